"""When a cached store is stale, what a rebuild keeps, and who may read a store."""

import gzip
import json
import os
import stat

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from dgcn.errors import DataError
from dgcn.partition import GraphRequest, build, ensure_store, open_store
from dgcn.partition.build import write_store
from dgcn.partition.cache_folder import private_folder
from dgcn.partition.stamps import Stamps
from dgcn.partition.writer import StoreWriter
from tests.partition.helpers import Dense

EDGES = "1,0\n1,2\n2,3\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DGCN_CACHE", str(tmp_path_factory.mktemp("cache")))
    before = os.umask(0o022)
    yield
    os.umask(before)


def stamped(folder, **flags):
    request = GraphRequest(**{name: str(value) for name, value in flags.items()})
    write_store(request, folder.path / "out", stamps=(stamps := Stamps()))
    stamps = Stamps(json.loads(json.dumps(stamps.answers)))
    assert stamps.first_change() is None
    return stamps


def write_split(folder, name, train, valid, test):
    for role, vertex in (("train", train), ("valid", valid), ("test", test)):
        folder.file(f"{vertex}\n", f"{name}/{role}.csv")
    return folder.path / name


def write_ogb(folder):
    for name, text in (("edge", EDGES), ("num-node-list", "4\n"), ("node-label", "0\n1\n0\n1\n")):
        folder.file(gzip.compress(text.encode()), f"ogb/raw/{name}.csv.gz")
    (folder.path / "ogb/split").mkdir()
    (folder.path / "ogb/split/time").symlink_to(write_split(folder, "first", 0, 1, 2))
    return folder.path / "ogb"


def retarget(link, target):
    link.unlink()
    link.symlink_to(target)


def test_a_linked_split_is_never_stale(folder):
    request = GraphRequest(str(write_ogb(folder)))
    assert Dense.of(ensure_store(request)).splits[:, 0].tolist() == [1, 2, 3, 0]
    write_split(folder, "first", 3, 1, 2)
    assert Dense.of(ensure_store(request)).splits[:, 0].tolist() == [0, 2, 3, 1]


@pytest.mark.parametrize("named", ["ogb", "ogb/raw"])
@pytest.mark.parametrize(
    "change",
    [
        lambda f: retarget(f.path / "ogb/split/time", write_split(f, "second", 2, 1, 0)),
        lambda f: write_split(f, "ogb/split/other", 2, 1, 0),
        lambda f: f.file("1\n2\n3\n4\n", "ogb/raw/node-feat.csv"),
        lambda f: f.file("0,3\n", "ogb/raw/edge.csv"),
        lambda f: (f.path / "first/test.csv").unlink(),
    ],
)
def test_files_that_appear_vanish_or_are_retargeted_make_a_dataset_stale(folder, named, change):
    write_ogb(folder)
    stamps = stamped(folder, graph=folder.path / named)
    change(folder)
    assert stamps.first_change()


@pytest.mark.parametrize("name", ["split/other", "raw/node-feat.csv"])
def test_a_dangling_link_in_a_dataset_is_refused(folder, name):
    (write_ogb(folder) / name).symlink_to("gone")
    with pytest.raises(DataError, match=f"{name} is a link to gone"):
        folder.store(graph=folder.path / "ogb")


def test_a_folder_of_edges_that_holds_a_raw_folder_is_read_whole(folder):
    folder.file("1,0\n", "parts/raw/a.csv")
    assert folder.store(edges=folder.file("1,2\n", "parts/b.csv").parent).facts.num_edges == 4


def test_a_folder_of_splits_that_holds_a_raw_folder(folder):
    splits = write_split(folder, "splits", 0, 1, 2)
    (splits / "raw").mkdir()
    stamps = stamped(folder, edges=folder.file(EDGES), labels=folder.file(np.array([0, 1, 0, 1])), splits=splits)
    folder.file("3\n", "splits/test.csv")
    assert stamps.first_change() == str(splits / "test.csv")


def test_a_glob_is_stale_with_its_matches_and_nothing_else(folder, monkeypatch):
    empty = folder.file("", "[odd]/d.parquet")
    pyarrow.parquet.write_table(pa.table({"source": [0], "target": [1]}), folder.path / "[odd]/b.parquet")
    monkeypatch.chdir(empty.parent)
    stamps = stamped(folder, edges="*.parquet")
    folder.file("a log", "[odd]/slurm.out")
    assert stamps.first_change() is None
    assert {os.path.basename(path) for path in stamps.files} == {"b.parquet", "d.parquet"}
    added = folder.file("", "[odd]/c.parquet")
    assert stamps.first_change()
    added.unlink()
    empty.write_bytes(b"PAR1")
    assert stamps.first_change() == str(empty)


def test_a_file_that_changes_while_it_is_read_gives_no_store(folder, monkeypatch):
    edges, write_ids = folder.file(EDGES), build._write_ids
    monkeypatch.setattr(build, "_write_ids", lambda *args: (edges.write_text("0,1\n"), write_ids(*args)))
    with pytest.raises(DataError, match=f"{edges} changed while"):
        folder.store(edges=edges)
    assert os.listdir(folder.path) == [edges.name]


def test_changed_sources_keep_the_earlier_store_and_touched_ones_add_none(folder, capsys, monkeypatch):
    edges = folder.file(EDGES)
    request = GraphRequest(edges=str(edges))
    first = ensure_store(request)
    assert ensure_store(request, show_progress=True).path == first.path and not capsys.readouterr().err
    edges.write_text("1,0\n")
    assert ensure_store(request).facts.num_vertices == 2
    edges.write_text(EDGES)
    monkeypatch.chdir(folder.path)
    again = ensure_store(GraphRequest(edges=edges.name))
    assert again.path == first.path and again.notes[0].startswith(edges.name)
    assert Dense.of(first).ids == Dense.of(open_store(first.path)).ids == [0, 1, 2, 3]
    assert sum(path.is_dir() for path in first.path.parent.iterdir()) == 2


def test_a_manifest_gains_no_absolute_path(folder, monkeypatch):
    monkeypatch.chdir(folder.file(EDGES, "edges.csv").parent)
    store = write_store(GraphRequest(edges="edges.csv"), folder.path / "out")
    assert str(folder.path) not in (store.path / "manifest.json").read_text()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("before", "holds", "after"),
    [(None, None, 0o700), (0o755, "stores", 0o700), (0o755, "thesis", 0o755), (0o1777, "stores", 0o1777)],
)
def test_the_cache_is_private_but_a_folder_with_other_uses_keeps_its_mode(folder, monkeypatch, before, holds, after):
    root = folder.path / "cache"
    if before:
        (root / holds).mkdir(parents=True)
        root.chmod(before)
    monkeypatch.setenv("DGCN_CACHE", str(root))
    assert (mode(private_folder("stores")), mode(root)) == (0o700, after)


def test_the_default_cache_of_an_earlier_release_is_closed(folder, monkeypatch):
    monkeypatch.delenv("DGCN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.path))
    old = folder.file("secret", "dgcn/stores/old/features.npy")
    store = ensure_store(GraphRequest(edges=str(folder.file(EDGES))))
    assert mode(folder.path / "dgcn") == mode(store.path.parent) == 0o700 and old.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_cache_is_refused(folder, monkeypatch):
    (folder.path / "stores").mkdir()
    os.chown(folder.path / "stores", 54321, 54321)
    monkeypatch.setenv("DGCN_CACHE", str(folder.path))
    with pytest.raises(DataError, match="belongs to another user"):
        private_folder("stores")
    assert mode(folder.path / "stores") == 0o755


@pytest.mark.parametrize(("source", "expected"), [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)])
def test_a_new_store_is_no_more_readable_than_its_sources(folder, source, expected):
    (edges := folder.file(EDGES)).chmod(source)
    store = folder.store(edges=edges)
    for path in (store.path, folder.store(graph=store.path, order="natural").path):
        assert (mode(path), {mode(file) for file in path.iterdir()}) == (expected, {source})


def test_an_empty_folder_keeps_its_mode_but_does_not_open_private_data(folder):
    (edges := folder.file(EDGES)).chmod(0o600)
    (path := folder.path / "out").mkdir(0o751)
    write_store(GraphRequest(edges=str(edges)), path)
    assert (mode(path), {mode(file) for file in path.iterdir()}) == (0o751, {0o600})


def test_a_replaced_store_keeps_its_modes_and_is_private_on_the_way(folder, monkeypatch):
    path, finish, seen = folder.store(edges=EDGES).path, StoreWriter.finish, []
    path.chmod(0o750)
    (path / "features.npy").chmod(0o600)
    path.with_name(f".{path.name}.partial").mkdir(0o755)
    monkeypatch.setattr(
        StoreWriter, "finish", lambda w, fields: (seen.append(mode(w.folder.parent)), finish(w, fields))
    )
    write_store(GraphRequest(edges=str(folder.file("1,0,2\n")), weight_column="2"), path)
    assert (seen, mode(path)) == ([0o700], 0o750)
    assert [mode(path / f"{name}.npy") for name in ("features", "columns", "weights")] == [0o600, 0o644, 0o600]
