"""The files of a store, the cache, downloads and the command."""

import errno
import functools
import http.server
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from xxhash import xxh3_64_intdigest

from dgcn.errors import DataError
from dgcn.partition import GraphRequest, ensure_store, fetch, open_store
from dgcn.partition.__main__ import main
from dgcn.partition.chunks import CHUNK_BYTES, HEADER_BYTES
from dgcn.partition.entries import Entries, offsets_of
from dgcn.partition.spill import Spool, row_spans
from dgcn.partition.store import manifest_checksum
from dgcn.partition.writer import StoreWriter
from tests.partition.helpers import Dense

EDGES = "1,0\n1,2\n2,3\n"


def rewrite_manifest(store, **changes):
    manifest = {**store.manifest, **changes}
    (store.path / "manifest.json").write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}))


def test_the_files_are_plain_npy(folder):
    store = folder.store(edges=EDGES, order="natural")
    assert np.load(store.path / "offsets.npy").tolist() == [0, 1, 3, 5, 6]
    assert np.load(store.path / "columns.npy").tolist() == [1, 0, 2, 1, 3, 2]
    np.testing.assert_array_equal(np.load(store.path / "features.npy")[1:3], store.read_features(1, 3))
    manifest = json.loads((store.path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["num_vertices"], manifest["num_edges"]) == (2, 4, 6)


def test_damage_is_found(folder):
    store = folder.store(edges=EDGES)
    store.verify()
    features = store.path / "features.npy"
    whole = features.read_bytes()
    features.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(DataError, match=r"features\.npy is damaged: its checksum"):
        open_store(store.path).verify()
    features.write_bytes(whole[:-4])
    with pytest.raises(DataError, match="rewritten while"):
        store.read_features(0, 1)
    with pytest.raises(DataError, match=r"features\.npy is damaged: it has"):
        open_store(store.path)
    features.write_bytes(whole)
    writer = StoreWriter(store.path)
    writer.write("columns", "<i4", [np.full(6, -1)])
    rewrite_manifest(store, arrays=store.manifest["arrays"] | writer.arrays)
    with pytest.raises(DataError, match="outside the graph"):
        open_store(store.path).read_edges(0, 4)
    manifest = store.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"num_edges": 6', '"num_edges": 7'))
    with pytest.raises(DataError, match=r"manifest\.json is damaged"):
        open_store(store.path)
    rewrite_manifest(store, format_version=3)
    with pytest.raises(DataError, match="version 3"):
        open_store(store.path)
    manifest.write_text(json.dumps({**store.manifest, "format_version": 3}))
    with pytest.raises(DataError, match=r"manifest\.json is damaged"):
        open_store(store.path)


def test_additions_are_ignored_unless_the_store_requires_them(folder):
    store = folder.store(edges=EDGES)
    writer = StoreWriter(store.path)
    writer.write("signatures", "<u8", [np.arange(4)])
    writer.write("edge_times", "<f8", [np.ones(6)])
    additions = {"arrays": store.manifest["arrays"] | writer.arrays, "kinds": [2, 2]}
    rewrite_manifest(store, **additions)
    open_store(store.path).verify()
    assert open_store(store.path).read_signatures(1, 3).tolist() == [1, 2]
    rewrite_manifest(store, **additions, requires=["kinds"])
    with pytest.raises(DataError, match="requires kinds"):
        open_store(store.path)


def test_offsets_past_two_to_the_31(folder):
    """The long row is a hole in a sparse file."""
    store, hole = folder.store(edges=EDGES, order="natural"), 2**32 + 5
    offsets = offsets_of(np.array([2**31 - 1, 2**31 - 1, 7, 2], np.int32))
    assert offsets[3] == hole and list(row_spans(offsets, 100)) == [(0, 1), (1, 2), (2, 4)]
    writer = StoreWriter(store.path)
    writer.write("offsets", "<i8", [offsets])
    number, tail = 4 * hole // CHUNK_BYTES, np.array([0, 0, 0, 0, 0, 1, 2], "<i4").tobytes()
    with open(store.path / "columns.npy", "wb") as file:
        file.seek(HEADER_BYTES + number * CHUNK_BYTES)
        file.write(tail + bytes(8 * number) + xxh3_64_intdigest(tail, number).to_bytes(8, "little"))
    columns = {**store.manifest["arrays"]["columns"], "shape": [hole + 2], "digest": "0" * 32}
    rewrite_manifest(store, num_edges=hole + 2, arrays=store.manifest["arrays"] | writer.arrays | {"columns": columns})
    rows = open_store(store.path).read_edges(3, 4)
    assert (rows.offsets.tolist(), rows.columns.tolist()) == ([0, 2], [1, 2])

    with open(folder.path / "spool", "w+b") as file:
        spool = Spool(file, np.int32)
        spool._length = hole
        spool.append(np.array([4, 5]))
        assert spool[hole - 1 :].tolist() == [0, 4, 5]
    last = 2**31 - 2
    entries = Entries.of(np.array([last, 0]), np.array([0, last])).transposed().sorted()
    assert (entries.sources.tolist(), entries.destinations.tolist()) == ([last, 0], [0, last])


def test_a_full_disk_keeps_the_old_store(folder, monkeypatch, capsys):
    out = folder.path / "out"
    command = ["--edges", str(folder.file(EDGES)), "--out", str(out), "--overwrite"]
    assert main(command) == 0
    before = open_store(out).manifest

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(StoreWriter, "finish", no_space)
    assert main([*command, "--directed"]) == 1
    assert "No space left" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    assert main(command) == 1
    assert "has 100 B free" in capsys.readouterr().err
    assert open_store(out).manifest == before and not list(folder.path.glob(".out*"))


def test_a_killed_run_leaves_no_store_and_the_next_cleans_up(folder):
    out = folder.path / "out"
    command = ["--edges", str(folder.file(EDGES)), "--out", str(out)]
    script = (
        "import os, sys; from dgcn.partition import __main__ as cli, writer;"
        "writer.StoreWriter.finish = lambda *_: os.kill(os.getpid(), 9); cli.main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, *command], timeout=120).returncode == -9
    assert list(folder.path.rglob("columns.npy")) and not list(folder.path.rglob("manifest.json")) and not out.exists()
    assert main(command) == 0
    assert not list(folder.path.glob(".out*"))


def test_the_cache_is_written_once_and_again_when_the_source_changes(folder, capsys):
    source = folder.file(EDGES)
    request = GraphRequest(edges=str(source))
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: ensure_store(request, show_progress=True), range(4)))
    assert capsys.readouterr().err.count("writing the store") == 1
    assert {store.path for store in stores} == {stores[0].path} and folder.path not in stores[0].path.parents
    status = source.stat()
    source.write_text("1,0\n1,2\n2,0\n")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ensure_store(request).facts.num_vertices == 3
    source.write_text("1,0\n1\n2,0\n")
    with pytest.raises(DataError, match="line 2"):
        ensure_store(request)


def test_a_store_is_used_as_it_is_unless_flags_ask_for_more(folder):
    store = folder.store(edges=EDGES, features=np.array([[0, 4.0]] * 4))
    assert ensure_store(GraphRequest(str(store.path), order="balanced"), schema=store.schema).path == store.path
    derived = ensure_store(GraphRequest(str(store.path), order="natural", normalize_features=True))
    assert (derived.order, derived.read_features(0, 1).tolist()) == ("natural", [[0, 1]])
    np.testing.assert_array_equal(Dense.of(derived).adjacency, Dense.of(store).adjacency)


@pytest.fixture
def server(folder, monkeypatch):
    """Serves a tiny Reddit on loopback."""
    data, graph, archive = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.savez(data, feature=np.eye(3), label=[0, 1, 0], node_types=[1, 2, 3])
    scipy.sparse.save_npz(graph, scipy.sparse.coo_matrix(1 - np.eye(3)))
    with zipfile.ZipFile(archive, "w") as opened:
        opened.writestr("reddit_data.npz", data.getvalue())
        opened.writestr("reddit_graph.npz", graph.getvalue())
    state = SimpleNamespace(body=archive.getvalue(), cut=0, requests=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(state.body)))
            self.end_headers()
            self.wfile.write(state.body[: len(state.body) - state.cut])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=functools.partial(running.serve_forever, 0.01), daemon=True).start()
        monkeypatch.setenv("DGCN_MIRROR", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("DGCN_CACHE", str(folder.path / "cache"))
        yield state
        running.shutdown()


def test_processes_that_start_together_download_once(folder, server):
    script = (
        "import sys; from dgcn.partition import *; print(ensure_store(GraphRequest(*sys.argv[1:])).facts.num_edges)"
    )
    command = [sys.executable, "-c", script, "Reddit", str(folder.path)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate(timeout=120)[0] for process in processes] == ["6\n"] * 3
    assert server.requests == ["/Reddit/reddit.zip"]
    assert sorted(os.listdir(folder.path / "Reddit/raw")) == ["reddit_data.npz", "reddit_graph.npz"]


def test_a_cut_download_is_not_kept(folder, server):
    request, server.cut = GraphRequest("Reddit", str(folder.path)), 10
    with pytest.raises(DataError, match="connection closed"):
        fetch(request)
    assert not (folder.path / "Reddit/raw").exists()
    server.cut = 0
    assert fetch(request) == folder.path / "Reddit"


def test_only_missing_files_are_downloaded(folder, server):
    folder.file("mine", "Flickr/raw/feats.npy")
    fetch(GraphRequest("Flickr", str(folder.path)))
    assert server.requests == [f"/Flickr/{name}" for name in ("adj_full.npz", "class_map.json", "role.json")]


def test_an_archive_replaces_none_of_the_users_files(folder, server):
    mine = folder.file(
        {"feature": np.ones((3, 5)), "label": [0, 1, 0], "node_types": [1, 2, 3]}, "Reddit/raw/reddit_data.npz"
    )
    before = mine.read_bytes()
    assert folder.store(graph="Reddit", root=folder.path).facts.num_features == 5
    assert mine.read_bytes() == before


def test_an_ogb_archive_unpacks_without_its_top_folder(folder, server):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        for name in ("raw/data.npz", "raw/node-label.npz", "split/time/train.csv.gz"):
            opened.writestr(f"papers100M-bin/{name}", "")
    server.body = archive.getvalue()
    assert (fetch(GraphRequest("ogbn-papers100M", str(folder.path))) / "split/time/train.csv.gz").exists()


def test_a_read_only_root_is_left_alone(folder, server):
    root = folder.path / "root"
    root.mkdir(0o555)
    assert fetch(GraphRequest("Reddit", str(root))) == folder.path / "cache/downloads/Reddit"
    assert not os.listdir(root)


def test_without_a_network_the_error_says_which_files_to_put_where(folder, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DGCN_MIRROR", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "*")
        with pytest.raises(DataError, match=rf"put reddit_data.npz, reddit_graph.npz in {folder.path}/Reddit/raw"):
            fetch(GraphRequest("Reddit", str(folder.path)))


def test_the_report_on_an_existing_store_leaves_it_untouched(folder, capsys, monkeypatch):
    store = folder.store(graph="synthetic")
    before = {file: file.stat().st_mtime_ns for file in store.path.iterdir()}
    monkeypatch.chdir(folder.path)
    assert main(["--graph", str(store.path), "--grid", "2x3", "--verify"]) == 0
    report = capsys.readouterr().out
    entries = report.split("\nentries")[1].split("imbalance")[0].replace(",", "").split()
    assert len(entries) == 6 and sum(map(int, entries)) == store.facts.num_edges
    assert all(part in report for part in ("every checksum matches", "per epoch", "per rank"))
    assert (folder.path / f"{store.path.name}-blocks-2x3.png").read_bytes().startswith(b"\x89PNG")
    assert {file: file.stat().st_mtime_ns for file in store.path.iterdir()} == before


def test_the_command_replaces_only_a_store_and_only_when_told(folder, capsys):
    edges, store = str(folder.file(EDGES)), folder.store(edges="1,0\n")
    folder.file("mine", f"{store.path.name}/notes.txt")
    for flags, message in (
        (["--out", str(folder.path), "--overwrite"], "is not a store"),
        (["--out", str(store.path)], "--overwrite"),
        (["--out", str(store.path), "--overwrite"], "would delete"),
        (["--order", "metis"], "--grid"),
        (["--memory", "lots"], "--memory takes"),
        (["--graph", "Cora"], "exclude each other"),
    ):
        assert main(["--edges", edges, *flags]) == 2
        assert message in capsys.readouterr().err
    assert open_store(store.path).facts == store.facts
    assert main(["--graph", "Redit"]) == 1
    assert "did you mean Reddit?" in capsys.readouterr().err


def test_a_store_is_not_replaced_if_that_loses_anything(folder, capsys, monkeypatch):
    store = folder.store(edges=EDGES)
    out, edges = ["--out", str(store.path), "--overwrite"], ["--edges", str(folder.file(EDGES))]
    for name in ("weights.npy", "blocks-mine.png", "blocks-2x2.png"):
        mine = folder.file("mine", f"{store.path.name}/{name}")
        assert main([*edges, *out]) == 2 and f"would delete {mine}" in capsys.readouterr().err
        mine.unlink()
    for flags in (["--graph", store.path, "--normalize-features"], ["--graph", store.path / "columns.npy"]):
        assert main([*map(str, flags), *out]) == 2 and "its own source" in capsys.readouterr().err
    assert main(["--graph", str(store.path), "--order", "natural", *out]) == 0

    late = store.path / "arrived while writing"
    monkeypatch.setattr(StoreWriter, "finish", lambda *_: late.touch())
    assert main([*edges, *out]) == 2 and late.exists() and open_store(store.path).order == "natural"


def test_a_picture_replaces_only_a_picture_of_ours(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder.path)
    edges = folder.file(EDGES, "edges.csv")
    command = ["--edges", "edges.csv", "--grid", "2x2"]
    photo = b"\x89PNG\r\n\x1a\n and so on"
    mine, default = folder.file(photo, "mine.png"), folder.file(photo, "edges.csv-blocks-2x2.png")
    for flags, message in (
        ([], "is not marked as dgcn's block picture"),
        (["--picture", "mine.png", "--out", "store"], "is not marked as dgcn's block picture"),
        (["--picture", "edges.csv", "--overwrite"], "one of the graph's files"),
        (["--picture", "store/manifest.json", "--out", "store", "--overwrite"], "a store's place"),
        (["--picture", ".", "--overwrite"], "not a plain file"),
    ):
        assert main([*command, *flags]) == 2
        error = capsys.readouterr().err
        assert message in error and "writing" not in error
    assert (mine.read_bytes(), default.read_bytes(), edges.read_text()) == (photo, photo, EDGES)
    assert not (folder.path / "store").exists()
    assert main([*command, "--out", "store", "--picture", "store/blocks-2x2.png"]) == 0
    assert main([*command, "--out", "store", "--picture", "mine.png", "--overwrite"]) == 0
    assert main(["--graph", "store", "--grid", "1x2", "--picture", "mine.png"]) == 0
    assert len(mine.read_bytes()) > 1000


@pytest.mark.parametrize(
    "flags", ["--layers 2", "--hidden 8", "--picture p.png", "--overwrite", "--out=", "--hidden 8 --grid 2x2 --quiet"]
)
def test_a_flag_that_would_do_nothing_is_refused(flags, capsys):
    assert main(["--graph", "synthetic", *flags.split()]) == 2
    assert capsys.readouterr().err.startswith(f"error: {flags.split()[0].rstrip('=')} ")


def test_help_loads_no_heavy_library():
    script = "import sys, dgcn.partition.cli as c; c.make_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "argparse" in modules and not {"torch", "pyarrow", "numpy"} & set(modules)
