"""Of a folder or a glob, whatever may be data is read or refused."""

import errno
import os

import pytest

from dgcn.errors import DataError
from dgcn.partition.paths import list_parts

EVERYTHING = ["parts", "parts/*", "parts/**", "parts/**/*"]


@pytest.fixture
def parts(folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    return folder.file("0,1\n", "parts/part-1.csv").parent


def listed(text, **options):
    return [str(path).removeprefix("parts/") for path in list_parts(text, **options)]


@pytest.mark.parametrize("text", ["parts", "parts/**/*.csv"])
def test_no_edge_vanishes_and_none_is_counted_twice(folder, parts, text):
    folder.file("1,2\n", "parts/licenses.csv")
    (parts / "linked").symlink_to(folder.file("2,3\n", "elsewhere/part-2.csv").parent)
    (parts / "again").symlink_to("linked")
    (parts / "alias.csv").symlink_to("part-1.csv")
    (parts / "linked/back").symlink_to(parts)
    (parts / "itself").symlink_to(".")
    graph = folder.graph(edges=parts.parent / text, no_header="edges", directed=True, duplicates="sum")
    assert graph.adjacency.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    assert "alias.csv" not in listed(text) and "alias.csv" in listed(text, aliases=True)


@pytest.mark.parametrize("text", EVERYTHING)
def test_only_what_is_certainly_no_data_is_skipped(folder, parts, text):
    clutter = """_SUCCESS _metadata _committed_12 .part-1.csv.crc ._part-1.csv .DS_Store Thumbs.db .part-1.csv.swp
        part-1.csv~ ~$part-1.csv .gitattributes .git/objects/12 .ipynb_checkpoints/part-1.csv README.md"""
    for name in clutter.split():
        folder.file("7,8\n", f"parts/{name}")
    for name in ("README", "readme.txt", "LICENSE", ".editorconfig"):
        folder.file("Edges of 2024, by day\n\nAsk before you copy.\n", f"parts/{name}")
    folder.file("", "parts/_temporary/0/_started")
    (parts / ".#part-1.csv").symlink_to("me@host.123")
    data = ["_day=2/part-9.csv", "_day=2/part-10.csv", "_extra.csv", "licenses.txt", "readme.csv", "~a"]
    for name in data:
        folder.file("1,2\n", f"parts/{name}")
    assert listed(text) == [*data[:4], "part-1.csv", *data[4:]]


@pytest.mark.parametrize("text", EVERYTHING)
@pytest.mark.parametrize(
    "name",
    [
        ".part-2.csv",
        ".hidden",
        "LICENSE.txt",
        ".old/part-2.csv",
        "_temporary/0/part-2.csv",
        "part-1.csv.bak",
        "gone.csv~",
    ],
)
def test_what_may_or_may_not_be_data_is_refused(folder, parts, text, name):
    folder.file("ann bob\nbob cy\n", f"parts/{name}")
    with pytest.raises(DataError, match=f"cannot tell whether parts/{name.split('/')[0]} is"):
        list_parts(text)
    assert listed(f"parts/*{name[1:]}" if name.endswith("bak") else f"parts/{name}") == [name]


@pytest.mark.parametrize("text", [*EVERYTHING, "parts/*.csv", "*/odd.csv"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to("gone"), "a link to gone, which does not exist"),
        (lambda path: path.symlink_to(path.name), "cannot read parts/odd.csv"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_what_cannot_be_read_is_refused(parts, text, make, message):
    make(parts / "odd.csv")
    with pytest.raises(DataError, match=message):
        list_parts(text)


@pytest.mark.parametrize("text", [*EVERYTHING, "parts/*/*.csv"])
def test_an_unreadable_subfolder_is_refused(folder, parts, monkeypatch, text):
    def listdir(path, real=os.listdir):  # Modes do not stop root.
        if path.name == "closed":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path)

    folder.file("1,2\n", "parts/closed/part-2.csv")
    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(DataError, match="cannot read parts/closed: Permission denied"):
        list_parts(text)


def test_a_link_to_a_folder_above_the_parts_is_refused(parts):
    (parts / "up").symlink_to("..")
    with pytest.raises(DataError, match="holds the parts and more"):
        list_parts("parts")
