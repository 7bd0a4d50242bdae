"""Altered bytes give an error or the right result, and ranks train only on one and the same store."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dgcn
from dgcn.errors import DataError
from dgcn.partition import GraphRequest, chunks, ensure_store, format_1, from_arrays, open_store
from dgcn.partition import store as store_module
from dgcn.partition.chunks import HEADER_BYTES
from dgcn.partition.spill import read_into
from dgcn.predict.job import predict
from dgcn.predict.options import parse_config
from tests.partition.helpers import Dense, table
from tests.support.runs import attempt, attempt_here, common_ending, ending_of, predict_on

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1/store"
CHUNK = 40
"""Small, and no multiple of a row."""


def random_store(folder, seed=0, count=24, **flags):
    rng = np.random.default_rng(seed)
    edges = [(f"v{a}", f"v{b}", a + 1) for a, b in rng.integers(count, size=(4 * count, 2)).tolist()]
    edges += [(f"v{a}", f"v{a}", 2) for a in range(0, count, 2)]
    nodes = [(f"v{a}", *rng.random(3), "xy"[a % 2]) for a in range(count)]
    tables = {"edges": table(edges, ["source", "target", "w"]), "features": table(nodes, ["id", *"abc", "label"])}
    return folder.store(**tables, weight_column="w", duplicates="sum", **flags)


def read_rows(store, start, stop):
    parts = store.read_edges(start, stop), store.read_vertices(start, stop)
    described = store.facts, store.schema, store.notes, store.slice_bounds(3)
    return [*map(vars, parts), store.read_features(start, stop), store.read_ids(start, stop), *described]


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def damaged(content, strangers, rng):
    content = bytearray(content)
    start = int(rng.integers(len(content)))
    stop = min(len(content), start + int(rng.choice([1, 4, CHUNK, 1000])))
    stranger = strangers[rng.integers(len(strangers))]
    match rng.integers(7):
        case 0:
            content[start] ^= 1 << int(rng.integers(8))
        case 1:
            content[start:stop] = bytes(stop - start)
        case 2:
            content[start:stop] = rng.bytes(stop - start)
        case 3:
            del content[start : stop if rng.integers(2) else None]
        case 4:
            first, second = (slice(HEADER_BYTES + n * CHUNK, HEADER_BYTES + (n + 1) * CHUNK) for n in (0, 1))
            content[first], content[second] = content[second], content[first]
        case 5:
            content[start:stop] = stranger[start:stop]
        case _:
            content = stranger
    return bytes(content)


@pytest.mark.parametrize("version", [1, 2])
def test_any_damage_gives_an_error_or_the_right_result(folder, monkeypatch, version):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", CHUNK)
    path = Path(shutil.copytree(FORMAT_1, folder.path / "old")) if version == 1 else random_store(folder).path
    twin = random_store(folder, order="random").path
    spans = [(0, 24), (0, 1), (5, 13), (23, 24), (7, 7)]
    right, rng, refusals = [read_rows(open_store(path), *span) for span in spans], np.random.default_rng(version), 0
    files = {file: file.read_bytes() for file in sorted(path.iterdir())}
    for file, content in files.items():
        strangers = [*files.values(), *[(twin / file.name).read_bytes()] * len(files)]
        for _ in range(150 if file.suffix == ".json" else 25):
            file.write_bytes(altered := damaged(content, strangers, rng))
            for index in (0, rng.integers(1, len(spans))):
                try:
                    found = read_rows(open_store(path), *spans[index])
                except DataError as error:
                    refusals += 1
                    assert "format version" not in str(error)
                else:
                    np.testing.assert_equal(found, right[index])
            if altered != content and file.suffix == ".npy":
                with pytest.raises(DataError):
                    open_store(path).verify()
        file.write_bytes(content)
    assert refusals > 500


def test_chunks_cannot_trade_places_along_with_their_checksums(folder, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 144)
    file = random_store(folder).path / "features.npy"
    header, first, second, sum_1, sum_2 = np.split(np.fromfile(file, np.uint8), np.cumsum([HEADER_BYTES, 144, 144, 8]))
    np.concatenate([header, second, first, sum_2, sum_1]).tofile(file)
    with pytest.raises(DataError, match="checksum is wrong"):
        open_store(file.parent).read_features(0, 1)


def test_every_range_reads_what_numpy_does(folder, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 10)
    monkeypatch.setattr(store_module, "_LOOPS_AT_ONCE", 3)
    store = random_store(folder)
    features, loops, weights = (np.load(store.path / f"{n}.npy") for n in ("features", "loop_rows", "loop_weights"))
    for start, stop in zip(*np.triu_indices(25), strict=True):
        np.testing.assert_equal(store.read_features(start, stop), features[start:stop])
        edges, inside = store.read_edges(start, stop), (loops >= start) & (loops < stop)
        np.testing.assert_equal([edges.loop_rows + start, edges.loop_weights], [loops[inside], weights[inside]])


def test_a_small_read_costs_one_chunk(folder, monkeypatch):
    store, sizes = folder.store(graph="synthetic"), []
    monkeypatch.setattr(chunks, "read_into", lambda file, array: (sizes.append(array.nbytes), read_into(file, array)))
    store.read_features(1000, 1001)
    assert sizes == [8, chunks.CHUNK_BYTES]


def test_a_large_file_of_format_1_is_hashed_whole_only_once(folder, monkeypatch):
    monkeypatch.setenv("DGCN_CACHE", str(folder.path / "cache"))
    monkeypatch.setattr(format_1, "_WORTH_KEEPING_BYTES", 280)
    path = Path(shutil.copytree(FORMAT_1, folder.path / "old"))
    right = np.load(path / "features.npy")
    assert folder.store(graph=path, order="natural").facts.num_vertices == 24
    (kept,) = [file for file in (folder.path / "cache/checksums").iterdir() if not file.suffix]
    flip(kept, -1)
    np.testing.assert_equal(open_store(path).read_features(0, 24), right)
    with monkeypatch.context() as patch:
        patch.setattr(format_1.Format1File, "_hash_file", None)
        np.testing.assert_equal(open_store(path).read_features(0, 24), right)
        flip(path / "features.npy", -1)
        with pytest.raises(DataError, match="checksum is wrong"):
            open_store(path).read_features(0, 24)
    flip(path / "features.npy", -1)
    monkeypatch.setenv("DGCN_CACHE", str(folder.file("no folder")))
    np.testing.assert_equal(open_store(path).read_features(0, 24), right)


def test_a_damaged_store_in_the_cache_is_written_again(folder, monkeypatch):
    monkeypatch.setenv("DGCN_CACHE", str(folder.path / "cache"))
    request = GraphRequest(edges=str(folder.file("1,0\n1,2\n")))
    right = Dense.of(store := ensure_store(request)).features
    flip(store.path / "features.npy", HEADER_BYTES)
    with pytest.raises(DataError, match="the next run"):
        Dense.of(open_store(store.path))
    with pytest.raises(DataError, match="damaged"):
        open_store(store.path)
    assert ensure_store(request).path == store.path
    np.testing.assert_equal(Dense.of(open_store(store.path)).features, right)
    (index,) = store.path.parent.glob("*.json")
    index.write_text(json.dumps({**json.loads(index.read_text()), "stamps": {"file": 1}}))
    assert ensure_store(request).path == store.path


def test_damage_that_one_rank_finds_ends_all(folder, ranks, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", CHUNK)
    path = random_store(folder).path
    assert attempt(ranks, 2, folder.path / "run", "--graph", path, "--epochs", 1).error is None
    for name, flags in (
        ("splits", []),
        ("columns", []),
        ("labels", ["--grid", "1x4"]),
        ("features", ["--schedule", "classic"]),
    ):
        flip(path / f"{name}.npy", -1)
        ending = attempt(ranks, 4, folder.path / name, "--graph", path, *flags)
        assert f"{name}.npy is damaged" in ending.error
        flip(path / f"{name}.npy", -1)
    flip(path / "id_bytes.npy", -1)
    assert "id_bytes.npy is damaged" in predict_on(ranks, 4, folder.path / "run", folder.path / "out.csv").error


def each_with_its_own(world, paths, run, out):
    own, grid = str(paths[world.rank]), dgcn.Grid(world)
    in_memory = from_arrays(9, [0, 8, 8], [8, 1, 2], order=["natural", "random"][world.rank])
    return [
        attempt_here(world, ["--graph", own, "--epochs", "1", "--out", f"{out}-run"], {}),
        ending_of(predict, world, parse_config(["--run", run, "--graph", own, "--out", f"{out}.csv"])),
        ending_of(dgcn.distribute, own, grid),
        ending_of(dgcn.distribute, in_memory, grid),
    ]


def test_ranks_refuse_stores_of_one_graph_in_two_orders(folder, ranks):
    splits = table((f"v{a}", "train") for a in range(24))
    first, second = (random_store(folder, order="random", data_seed=seed, splits=splits) for seed in (0, 1))
    assert (first.facts, first.order) == (second.facts, second.order)
    copy, run = shutil.copytree(first.path, folder.path / "copy"), str(folder.path / "run")
    assert common_ending(ranks.run(2, train_each, [first.path, copy], run)).error is None
    for endings in zip(
        *ranks.run(2, each_with_its_own, [first.path, second.path], run, folder.path / "x"), strict=True
    ):
        assert "the checksum of the vertex order is" in common_ending(endings).error


def train_each(world, paths, out):
    return attempt_here(world, ["--graph", str(paths[world.rank]), "--epochs", "1", "--out", out], {})
