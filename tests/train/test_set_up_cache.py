"""A second run reads what the first has planned, and gives the same bits whatever the cache holds."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from dgcn.__main__ import main
from dgcn._util.lock import Lock
from dgcn.kernels import make_kernel, native_kernel
from dgcn.partition import GraphRequest, ensure_store, set_up_files
from dgcn.summa import adjacency, set_up_cache
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import read_metrics
from tests.support.graphs import Case, cut_finely

CASE = Case(vertices=300, edges=9000, features=70, weighted=True)
pytestmark = pytest.mark.skipif(make_kernel().name != "native", reason="only the native kernel's tiles are kept")


def train_as_if_large(world, cache, limit, flags):
    """The weights' checksum, how many tiles this rank made, and the bytes of rows that set-up sent."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, DGCN_CACHE=str(cache), DGCN_CACHE_LIMIT=limit))
        stack.enter_context(patch.object(adjacency, "LEAST_ENTRIES", 0))
        stack.enter_context(patch.object(native_kernel, "_is_small", lambda block: False))
        stack.enter_context(patch.multiple(set_up_cache, _LEAST_SECONDS=0, _READ_RATE=float("inf")))
        stack.enter_context(cut_finely())
        make = native_kernel.NativeKernel.prepare
        made = stack.enter_context(patch.object(native_kernel.NativeKernel, "prepare", autospec=True, side_effect=make))
        summary = train(world, parse_config(flags)).summary
    return summary["model_sha256"], made.call_count, summary["setup_bytes"]["activations"]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """One graph, and others that differ from it in a single weight, feature, loop or training vertex."""
    folder, whole = tmp_path_factory.mktemp("graphs"), CASE.build()
    edge = int((whole.edge_index[0] != whole.edge_index[1]).nonzero()[0])
    loop, vertex = int((whole.edge_index[0] == whole.edge_index[1]).nonzero()[0]), int(whole.edge_index[0, edge])

    def changed(name, place, value):
        (values := getattr(whole, name).clone())[place] = value
        return replace(whole, **{name: values})

    graphs = whole, changed("edge_weight", edge, 9), changed("x", vertex, 9), changed("edge_weight", loop, 9)
    for number, graph in enumerate((*graphs, changed("splits", -1, 2))):
        torch.save(graph.as_pyg(), folder / f"{number}.pt")
        assert main(["partition", "--graph", f"{folder}/{number}.pt", "--out", f"{folder}/{number}", "--quiet"]) == 0
    return [folder / str(number) for number in range(5)]


@pytest.fixture
def run(ranks, stores, tmp_path):
    def run(size, flags="", store=0, limit="1G"):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        flags = f"--graph {stores[store]} --out {out} --grid 1x{size} --epochs 2 --hidden 20 --quiet {flags}".split()
        results = ranks.run(size, train_as_if_large, tmp_path / "cache", limit, flags)
        (checksum, _, sent), lines = results[0], read_metrics(out)
        return (
            (checksum, [(line["loss"], line["bytes"]["activations"]) for line in lines]),
            sum(r[1] for r in results),
            sent,
        )

    return run


@pytest.mark.parametrize(("size", "flags"), [(2, "--layers 3"), (1, "--model sage --aggr max --dtype bf16 --epochs 1")])
def test_a_second_run_makes_no_tile_and_no_first_product(run, size, flags, tmp_path):
    (expected, tiles, sent), (result, tiles_again, sent_again) = run(size, flags), run(size, flags)
    assert result == expected and tiles_again == 0 and any((tmp_path / "cache/set-up").iterdir())
    assert size == 1 or (tiles > 0 and sent_again < sent / 4)


def test_nothing_is_taken_from_another_graph_or_setting(run):
    others = [("", store) for store in range(1, 5)] + [(flags, 0) for flags in ("--model sage", "--dtype bf16")]
    expected = [run(2, *other, limit="0")[0] for other in others]
    first = run(2)[0]
    assert [run(2, *other)[0] for other in others] == expected
    assert first not in expected


def test_files_that_are_damaged_swapped_or_missing_on_one_rank_are_made_again(run, tmp_path):
    expected, tiles, _ = run(2)
    files = sorted((tmp_path / "cache/set-up").iterdir(), key=lambda file: -file.stat().st_size)
    files[0].unlink()  # one rank's rows of the first product
    assert run(2)[0] == expected
    contents = [file.read_bytes() for file in files]
    for number, (file, content) in enumerate(zip(files, contents, strict=True)):
        flipped = content[:30] + bytes([content[30] ^ 1]) + content[31:]
        file.write_bytes([flipped, content[:-1], b"", contents[number - 1]][number % 4])
    assert run(2)[:2] == (expected, tiles)


def test_a_run_needs_no_cache_but_a_limit_that_can_be_read(run, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert run(1)[:2] == run(1)[:2]
    with pytest.raises(AssertionError, match=r"DGCN_CACHE_LIMIT is a size.*'plenty'"):
        run(1, limit="plenty")


def test_what_was_used_longest_ago_makes_room(tmp_path, monkeypatch):
    monkeypatch.setenv("DGCN_CACHE", str(tmp_path))
    keys, content, folder = [f"{number:032x}" for number in range(5)], np.zeros(984, np.uint8), tmp_path / "set-up"
    for age, key in enumerate(keys[:3]):
        set_up_files.keep(key, content, 3000, 1)
        os.utime(folder / key, (age, age))
    (folder / "mine.txt").write_bytes(bytes(9000))
    with set_up_files.sound_file(keys[0]) as found:
        assert found[1] == 984
    set_up_files.keep(keys[3], content, 3000, 1)
    set_up_files.keep(keys[4], content, 3000, 2)  # Two ranks' files would take more than half.
    assert sorted(os.listdir(folder)) == [keys[0], keys[2], keys[3], "mine.txt"]


def test_the_command_lists_and_clears_only_what_dgcn_has_put_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DGCN_CACHE", str(tmp_path))
    store = ensure_store(GraphRequest("synthetic")).path
    entry = f"stores/{store.name.rpartition('-')[0]}"
    set_up_files.keep("0" * 32, np.zeros(2032, np.uint8), 10**6, 1)
    theirs = [tmp_path / name for name in ("stores/mine/a", "downloads/taxes.pdf", "set-up/notes", "other")]
    for file in (*theirs, tmp_path / "downloads/Cora/raw/a"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")

    def command(*flags):
        return main(["cache", *flags]), "".join(capsys.readouterr())

    status, listed = command()
    assert status == 0 and all(
        name in listed for name in (entry, "1 B  downloads/Cora", "2 KiB  set-up (at most 4 GiB)")
    )
    assert "has no 'stores/mine'" in command("--clear", "set-up", "stores/mine")[1]
    with closing(Lock(tmp_path / f"{entry}.held", 0)):
        status, message = command("--clear", "all")
    assert status and "is being written" in message and command()[1] == listed
    assert command("--clear", "set-up") == (0, "removed 2 KiB\n") and store.exists()
    assert command("--clear", "all")[0] == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(theirs)
