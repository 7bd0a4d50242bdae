"""The manual's commands run, page by page, and its links lead somewhere."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from dgcn.__main__ import main
from dgcn.train.config import parse_config
from tests.support.docs import PAGES, blocks

COMMAND = re.compile(r"(?:^(?:\$ )?dgcn |-m dgcn\.)(train|partition|predict|plan|doctor|report)\b(.*)", re.MULTILINE)
DOWNLOADED = re.compile(r"^(--graphname=)?(?:data/)?(?:Reddit\d*|Cora)$")


def commands(page):
    text = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    return [(name, shlex.split(flags, comments=True)) for name, flags in COMMAND.findall(text)]


def shrink(name, flags):
    """The same command in one process, for a few epochs, with the embedded graph for any that is downloaded."""
    flags = [DOWNLOADED.sub(r"\1synthetic", flag) for flag in flags]
    if name == "train" and "--list-reducers" not in flags:
        parse_config(flags)
        flags += ["--grid", "auto", "--device", "cpu"] * (not any("--accperrank" in flag for flag in flags))
        flags += ["--epochs", "3"] * ("--epochs" not in flags)
    return [name, *flags, *["--nproc", "1"] * ("--nproc" in flags)]


def write_users_files(folder):
    (folder / "edges.csv").write_text("source,target\n" + "".join(f"v{i},v{(i + 2) % 40}\n" for i in range(40)))
    rows = "".join(f"v{i},{i % 2 + i / 100},{i % 7},{'ab'[i % 2]}\n" for i in range(40))
    (folder / "nodes.csv").write_text("id,length,age,topic\n" + rows)
    (folder / "march").mkdir()
    shutil.copy(folder / "edges.csv", folder / "march")
    as_wide_as_the_embedded_graph = "".join(f"v{i}{f',{i / 10}' * 64}\n" for i in range(40))
    (folder / "march" / "features.csv").write_text(as_wide_as_the_embedded_graph)


def follow(world, page, folder):
    start = Path.cwd()
    os.chdir(folder)
    try:
        for name, flags in commands(page):
            try:
                status = main(shrink(name, flags))
            except SystemExit as stopped:
                status = stopped.code
            assert not status, f"dgcn {name} {shlex.join(flags)}"
        if page.name in ("README.md", "cagnet.md", "store.md"):  # the other pages' code has tests of its own
            for block in blocks(page, "python"):
                exec(block, {"__name__": "__main__"})
    finally:
        os.chdir(start)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if commands(page)])
def test_a_pages_examples_run(ranks, tmp_path, name):
    write_users_files(tmp_path)
    ranks.run(1, follow, PAGES[name], tmp_path)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in PAGES["README.md"].read_text()] == ["README.md"]
