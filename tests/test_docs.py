"""The examples of this manual and of the first release's run, links lead somewhere, and the reference is whole."""

import re
import runpy
import shlex
import shutil

import pytest
import torch

from dgcn.__main__ import main
from dgcn.errors import UsageError
from dgcn.export.scorer.command import main as score
from dgcn.train.config import parse_config
from scripts import reference
from tests.reducers.support import LOOPBACK
from tests.support.docs import CHECKOUT, PAGES, blocks

COMMAND = re.compile(
    r"(?:^(?:\$ )?dgcn |-m dgcn\.)(train|partition|predict|plan|doctor|report|sweep|evaluate|export|cache)\b(.*)",
    re.MULTILINE,
)
SCORER = re.compile(r"^python (\S+)/score\.py (.*)", re.MULTILINE)
DOWNLOADED = re.compile(r"^(--graphname=)?(?:data/)?(?:Reddit\d*|Cora)$")
TESTED_ELSEWHERE = ("library.md", "models.md", "reducers.md")
FIRST_MANUAL = CHECKOUT / "tests/fixtures/manual-0.1.0"
"""Its Python examples, with the commands whose output they read. They stand for users' programs: never edit them."""


def commands(page):
    text = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    return [(name, shlex.split(flags, comments=True)) for name, flags in COMMAND.findall(text)]


def has_examples(page):
    return page != reference.PAGE and bool(commands(page) or page.name == "fit.md")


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
    purchases = "".join(f"{i % 20},{i * i % 31}\n" for i in range(200))
    (folder / "purchases.csv").write_text("user_id,item_id\n" + purchases)
    (folder / "wishes.csv").write_text("user_id,item_id\n3,4\n")
    (folder / "april").mkdir()
    (folder / "april/edges.csv").write_text((folder / "edges.csv").read_text() + "v1,w1\nv2,w2\n")
    (folder / "april/nodes.csv").write_text((folder / "nodes.csv").read_text() + "w1,1.1,3,b\nw2,0.1,4,a\n")
    (folder / "march").mkdir()
    shutil.copy(folder / "edges.csv", folder / "march")
    as_wide_as_the_embedded_graph = "".join(f"v{i}{f',{i / 10}' * 64}\n" for i in range(40))
    (folder / "march" / "features.csv").write_text(as_wide_as_the_embedded_graph)


def follow(world, page, folder, with_python=True):
    write_users_files(folder)
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        for name, flags in commands(page):
            try:
                status = main(shrink(name, flags))
            except SystemExit as stopped:
                status = stopped.code
            assert not status, f"dgcn {name} {shlex.join(flags)}"
        for export, flags in SCORER.findall("".join(blocks(page, "sh"))):
            assert score(folder / export, shlex.split(flags)) == 0
        if with_python:
            exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if has_examples(page)])
def test_a_pages_examples_run(ranks, tmp_path, name):
    ranks.run(1, follow, PAGES[name], tmp_path, with_python=name not in TESTED_ELSEWHERE)


@pytest.mark.parametrize("name", ["README", "cagnet", "predict", "reducers", "store"])
def test_the_first_manuals_examples_still_run(ranks, tmp_path, name):
    ranks.run(1, follow, FIRST_MANUAL / f"{name}.md", tmp_path)


def follow_the_changelog(world, folder):
    with pytest.raises(UsageError, match="delete the division"):
        follow(world, FIRST_MANUAL / "library.md", folder)
    upgraded = folder / "upgraded" / "library.md"
    upgraded.parent.mkdir()
    upgraded.write_text((FIRST_MANUAL / "library.md").read_text().replace(" / grid.size", ""))
    follow(world, upgraded, upgraded.parent)


def test_the_first_manuals_library_page_fails_loudly_until_its_penalty_is_undivided(ranks, tmp_path):
    ranks.run(1, follow_the_changelog, tmp_path)


def load_in_plain_pyg(world, folder):
    follow(world, FIRST_MANUAL / "models.md", folder)
    model = runpy.run_path(str(FIRST_MANUAL / "pyg_models.py"))["load_run"](folder / "runs/sage")
    return tuple(model(torch.ones(2, 64), torch.tensor([[0], [1]])).shape)


def test_the_first_manuals_pyg_models_still_load_a_run(ranks, tmp_path):
    assert ranks.run(1, load_in_plain_pyg, tmp_path) == [(2, 8)]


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


def test_the_reference_is_up_to_date():
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.render()
    assert is_current, "docs/reference.md is stale; run python -m scripts.reference"


def undescribed(entry, owner=None):
    """A short method may describe a parameter in its prose, in backticks, and `forward` under `Shapes:`."""
    covered = reference.described(entry.doc)
    if owner is not None:
        covered |= set(re.findall(r"`\**(\w+)", entry.doc))
    if entry.name.endswith(".forward"):
        covered |= set(re.findall(r"\w+", "".join(reference.section(part.doc, "Shapes") for part in (entry, owner))))
    parameters = entry.signature.parameters if entry.signature and entry.name != reference.FLAGS else ()
    gaps = [f"{entry.name}({name})" for name in parameters if name not in covered] if entry.doc else [entry.name]
    return gaps + [gap for member in entry.members for gap in undescribed(member, entry)]


@pytest.mark.parametrize("module", reference.MODULES)
def test_public_names_and_their_parameters_are_described(module):
    gaps = [gap for entry in reference.public_names(module) for gap in undescribed(entry)]
    assert not gaps, f"no docstring describes {', '.join(gaps)}"
