"""The shape of the package, read from its import statements. Those in functions and those for types count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import dgcn

PACKAGE = Path(__file__).parents[1] / "dgcn"
COMMANDS = {"train", "predict", "evaluate", "export", "plan", "report", "doctor", "cache"}


def read_imports(package):
    """Each (importer, imported) pair of modules. A package stands for its `__init__.py`.

    A name that is taken from the root, such as `dgcn.Grid`, is listed as if it were a module.
    """
    files = list(package.glob("*.py"))
    for folder in filter(Path.is_dir, package.iterdir()):  # one by one, since a glob would not enter a link
        files += folder.rglob("*.py")
    sources = {".".join(path.relative_to(package.parent).with_suffix("").parts): path.read_text() for path in files}
    modules = {name.removesuffix(".__init__") for name in sources}
    root, pairs = package.name, set()
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            targets = []
            if isinstance(node, ast.Import):
                targets = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = ".".join([*name.split(".")[: -node.level], *filter(None, [node.module])])
                names = [f"{base}.{alias.name}" for alias in node.names]
                targets = [full if full in modules or base == root else base for full in names]
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == root:
                targets = [f"{root}.{node.attr}"]
            pairs |= {(name.removesuffix(".__init__"), target) for target in targets if target.startswith(f"{root}.")}
    return pairs


def top_level(module):
    """`nn` for `dgcn.nn.models`, and `dgcn` for the package itself."""
    return module.split(".")[:2][-1]


def find_cycle(pairs, unit=str):
    """The members of one cycle among the units that the modules belong to, or nothing."""
    sorter = TopologicalSorter()
    for importer, imported in sorted(pairs):
        if unit(importer) != unit(imported):
            sorter.add(unit(imported), unit(importer))
    try:
        sorter.prepare()
    except CycleError as error:
        return error.args[1]
    return []


@pytest.fixture(scope="module")
def imports():
    return read_imports(PACKAGE)


@pytest.mark.parametrize("unit", [str, top_level], ids=["modules", "packages"])
def test_imports_point_one_way(imports, unit):
    # Entry points stand above everything, and dgcn/__init__.py loads its public names only on first use.
    exempt = {pair for pair in imports if pair[0].endswith(".__main__") or pair[0] == "dgcn"}
    cycle = find_cycle(imports - exempt, unit)
    assert not cycle, " imports ".join(cycle)


def test_nothing_imports_an_entry_point(imports):
    assert not {pair for pair in imports if pair[1].endswith(".__main__")}


def test_no_module_reaches_another_through_the_lazy_public_names(imports):
    """That would hide a cycle behind the exemption."""
    lazy = {f"dgcn.{name}" for name in dgcn.__all__} - {f"dgcn.{path.stem}" for path in PACKAGE.iterdir()}
    assert not {pair for pair in imports if pair[1] in lazy}


def test_no_command_imports_another(imports):
    assert not {(a, b) for a, b in imports if top_level(a) in COMMANDS and top_level(b) in COMMANDS - {top_level(a)}}


def test_layers_use_only_what_summa_exports(imports):
    assert not {(a, b) for a, b in imports if top_level(a) == "nn" and b.startswith("dgcn.summa.")}


def test_there_are_at_most_six_loose_modules():
    loose = [path.name for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]
    assert len(loose) <= 6, loose


@pytest.mark.parametrize(
    "statement",
    [
        "import toy.a.x",
        "from toy.a import x",
        "from ..a.x import name",
        "def later():\n    from toy.a.x import name",
        "if TYPE_CHECKING:\n    from toy.a.x import name",
    ],
)
def test_a_planted_cycle_is_found(tmp_path, statement):
    package, linked = tmp_path / "toy", tmp_path / "elsewhere"
    (package / "a").mkdir(parents=True)
    linked.mkdir()
    (package / "b").symlink_to(linked)
    (package / "a/x.py").write_text("from toy.b.y import name")

    def cycles(**sources):
        for name, source in sources.items():
            (linked / f"{name}.py").write_text(source)
        return [set(find_cycle(read_imports(package), unit)) for unit in (str, top_level)]

    assert cycles(y="import os", z="import toy.b.y") == [set(), set()]
    assert cycles(z=statement) == [set(), {"a", "b"}]
    assert cycles(y=statement) == [{"toy.a.x", "toy.b.y"}, {"a", "b"}]
