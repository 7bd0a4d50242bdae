"""Names, options, and users' own compressors."""

import re
import sys
from dataclasses import replace

import pytest
import torch

from dgcn.errors import UsageError
from dgcn.reducers import make_reducer
from dgcn.reducers.presets import PRESETS
from dgcn.reducers.sparsifiers import TopK
from dgcn.reducers.spec import describe_reducers
from dgcn.train.config import parse_config
from tests.reducers.support import LOOPBACK, NAMES, assert_close, assert_replicas_agree, exact_sum, gradients, memory
from tests.support.docs import PAGES, blocks

MANUAL = PAGES["reducers.md"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("QSGD", "qsgd-elias"),
        ("QSGDReducer", "qsgd-elias"),
        ("qsgd", "qsgd"),
        ("TernGrad", "terngrad-split"),
        ("terngrad", "terngrad"),
        ("TopKReducerRatio", "topk-ratio"),
        ("NoneReducer", "dense-gather"),
        ("majority vote", "signum"),
        (" Topk_Ring ", "topk-ring"),
        ("PowerSGD", "powersgd"),
    ],
)
def test_spellings(spelling, name):
    assert make_reducer(spelling).name == name


def test_every_name_and_alias_answers_and_is_listed(capsys):
    with pytest.raises(SystemExit) as stopped:
        parse_config(["--list-reducers"])
    listing = capsys.readouterr().out
    assert stopped.value.code == 0 and len(set(NAMES)) == 34
    for preset in PRESETS:
        assert re.search(rf"^{preset.name}( +\(also {preset.alias}\))?$", listing, re.MULTILINE)
        for spelling in (preset.name, preset.alias, f"{preset.alias}Reducer") if preset.alias else (preset.name,):
            assert make_reducer(spelling).name == preset.name
    assert "options: min_numel=16384, rank=4, warm_start=true" in listing


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("qsgd: bits = 4 ,", {"bits": 4}),
        ("RankK:r=3,reuse-query=OFF", {"rank": 3, "warm_start": False}),
        ("qsgd-multiscale:bits=(2, 4, 9)", {"bits": (2, 4, 9)}),
        ("randk-twoscale:bits=2/4,rescale,k=none", {"bits": (2, 4), "rescale": True, "k": None}),
        ("topk-ratio:ratio=1e-3", {"ratio": 0.001}),
    ],
)
def test_options(spec, options):
    compressor = make_reducer(spec).compressor
    assert {key: getattr(compressor, key) for key in options} == options


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("powersdg", "did you mean powersgd"),
        ("", "there is no reducer ''"),
        ("qsgd:bit=4", "did you mean bits"),
        ("terngrad:bits=4", "it takes none"),
        ("qsgd:bits", "needs a value"),
        ("qsgd:bits=4,bits=5", "given twice"),
        ("qsgd:bits=2.5", "whole number"),
        ("qsgd:bits=0", "from 1 to 23"),
        ("qsgd-maxnorm:bits=32", "from 1 to 23"),
        ("qsgd-packed:bits=9", "from 1 to 8"),
        ("qsgd-twoscale:bits=2/4/6", "takes 2 numbers"),
        ("qsgd-multiscale:bits=6/6", "must increase"),
        ("topk:k=0", "at least 1"),
        ("topk-ring:block=0", "at least 1"),
        ("topk-ratio:ratio=nan", "finite"),
        ("topk-ratio:ratio=0,01", "finite"),
        ("topk-ratio:ratio=5", r"in \(0, 1\]"),
        ("powersgd:rank=0", "at least 1"),
        ("powersgd:warm_start=maybe", "true or false"),
        ("sketch:rows=0", "rows must be"),
        ("sketch:momentum=1", r"in \[0, 1\)"),
        ("sketch:flush,aggregate=off", "cannot go with"),
        ("local-topk:p2=2", "number of ranks, 1"),
        ("pkk:p2=0", "at least 1"),
        ("signum:accumulate_error", "no option"),
        ("missing.py:Mine", "does not exist"),
        ("missing.py", "name the class"),
        ("no_such_module.Mine", "cannot import"),
        ("json.JSONDecoder", "no subclass"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(spec, reason):
    with pytest.raises(UsageError, match=reason):
        make_reducer(spec)


@pytest.fixture
def example(tmp_path):
    """The manual's own compressor, as a file."""
    source = next(block for block in blocks(MANUAL, "python") if "(Compressor)" in block)
    assert len(source.splitlines()) <= 20
    (tmp_path / "mine.py").write_text(source)
    return tmp_path / "mine.py"


def reduce_twice(world, spec):
    reducer = make_reducer(spec, world)
    outputs = [reducer.reduce(gradients(world.rank, step))["first.weight"] for step in range(2)]
    assert_replicas_agree(world, {"last": outputs[1]})
    assert reducer.bytes_sent == 2 * (world.size - 1) * (616 + 3 * 4 + 3 * 2 * 8)  # signs, scales and checksums
    inputs = sum(exact_sum(world, step)["first.weight"] for step in range(2))
    return inputs - sum(outputs), memory(reducer)["first.weight"]


def test_the_manuals_compressor_runs_from_its_file(ranks, example):
    unsent, residuals = zip(*ranks.run(3, reduce_twice, f"{example}:Ternary:threshold=0.5"), strict=True)
    assert_close(unsent[0], sum(residuals))
    assert "Ternary" not in describe_reducers()


def test_a_compressor_is_found_by_module_and_by_entry_point(example, monkeypatch):
    package = example.parent / "mine-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[dgcn.reducers]\nmy-ternary = mine:Ternary\n")
    monkeypatch.syspath_prepend(example.parent)
    try:
        for name in ("mine.Ternary", "my-ternary"):
            total = make_reducer(f"{name}:threshold=1").reduce({"x": torch.tensor([3.0, -1, 0, -4])})["x"]
            assert total.tolist() == [3.5, 0, 0, -3.5]
        assert "my-ternary" in describe_reducers()
        with pytest.raises(UsageError, match="did you mean my-ternary"):
            make_reducer("my-ternery")
    finally:
        del sys.modules["mine"]


def test_the_resolved_spec_rebuilds_a_preset_under_other_defaults(monkeypatch):
    specs = [*NAMES, "TopK:k=7", "topk-ratio:ratio=1e-7", "qsgd-multiscale:b=2,4,9", "topk-ring:k=none", "sketch:half"]
    reducers = [make_reducer(spec) for spec in specs]
    monkeypatch.setattr(
        "dgcn.reducers.spec.PRESETS", [replace(each, floors=dict.fromkeys(each.floors, 5)) for each in PRESETS]
    )
    for kind in {preset.kind for preset in PRESETS if preset.options()}:
        monkeypatch.setattr(kind.__init__, "__defaults__", (object(),) * len(kind.__init__.__defaults__))
    for reducer in reducers:
        rebuilt = make_reducer(reducer.spec)
        assert (rebuilt.name, rebuilt.compressor) == (reducer.name, reducer.compressor)
        assert rebuilt.spec == reducer.spec == reducer.statistics()["spec"]


def test_the_resolved_spec_rebuilds_a_users_class_from_any_folder(example, monkeypatch):
    more = 'threshold: float = 0.7\n    label: str = "Aa"\n    pair: str = "a,b"\n    kind: type = int'
    example.write_text(example.read_text().replace("threshold: float = 0.7", more))
    monkeypatch.chdir(example.parent)
    reducer = make_reducer("mine.py:Ternary")
    assert reducer.spec == f"{example}:Ternary:threshold=0.7,label=Aa"
    monkeypatch.chdir("/")
    example.write_text(example.read_text().replace("0.7", "0.125"))
    assert vars(make_reducer(reducer.spec).compressor) == vars(reducer.compressor)
    assert make_reducer(make_reducer(TopK(k=3, flat=True)).spec).compressor == TopK(k=3, flat=True)


def test_the_manual_lists_every_preset_and_alias():
    manual = MANUAL.read_text()
    assert all(f"| `{preset.name}` | {preset.alias or '–'} |" in manual for preset in PRESETS)


def run_examples(world):
    examples = blocks(MANUAL, "python")
    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        for block in examples:
            exec(block, {"__name__": __name__})
    return len(examples)


def test_the_manuals_examples_run(ranks):
    assert ranks.run(1, run_examples) == [6]
