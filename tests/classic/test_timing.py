"""--timing and --runs, under both schedules."""

import json
from statistics import fmean, median
from unittest.mock import patch

import pytest

from dgcn.comm import LocalCommunicator
from dgcn.comm.timing import Stopwatch
from dgcn.train.config import parse_config
from dgcn.train.job import train
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.graphs import Case

SHARED = ["sparse product", "dense product"]
PHASES = {
    "classic": [*SHARED, "adjacency broadcast", "row broadcast", "column broadcast"],
    "stationary": [*SHARED, "row exchange", "column exchange"],
}


@pytest.fixture(scope="module")
def graph(saved):
    return [*saved(Case()), "--hidden", 4, "--eval-every", 0]


@pytest.mark.parametrize("schedule", PHASES)
def test_every_byte_is_in_its_phase(ranks, graph, tmp_path, schedule):
    flags = ["--schedule", schedule, "--grid", "2x2", "--epochs", 2, "--bucket-mib", 0, "--timing"]
    train_on(ranks, 4, tmp_path, *graph, *flags)
    summary = json.loads((tmp_path / "summary.json").read_text())
    phases, sent = summary["timing"], summary["epoch_bytes"]
    named = {f"{direction} {name}" for direction in ("forward", "backward") for name in PHASES[schedule]}
    assert set(phases) >= named | {"forward loss", "gradient reduction"}
    assert ("backward transpose" in phases) == (schedule == "classic")
    for spread in (spread for phase in phases.values() for spread in phase.values()):
        assert 0 <= spread["min"] <= spread["mean"] <= spread["max"]

    def total(*endings):
        return 4 * sum(phase["bytes"]["mean"] for name, phase in phases.items() if name.endswith(endings))

    assert total("") - total("gradient reduction") == sent["adjacency"] + sent["activations"]
    assert total("adjacency broadcast") == sent["adjacency"]
    # Phases count control messages too, and a reducer's first step has one.
    assert sent["gradients"] <= total("gradient reduction") < sent["gradients"] + 100
    assert total("product", "other") == 0


def train_by_ticks(world, argv):
    """Train with a clock that advances a second at each reading, and note how many collectives came before each."""
    readings = []

    def read(watch, device):
        readings.append(world.traffic.collectives)
        watch._host, watch._event = len(readings), None

    with patch.object(Stopwatch, "__init__", read):
        summary = train(world, parse_config([*map(str, argv), "--quiet"])).summary
    return summary, readings


@pytest.mark.parametrize("schedule", PHASES)
def test_the_phases_add_up_to_the_epoch(ranks, graph, tmp_path, schedule):
    flags = [*graph, "--schedule", schedule, "--epochs", 3, "--timing", "--out", tmp_path]
    ((summary, _),) = ranks.run(1, train_by_ticks, flags)
    epoch = fmean(line["seconds"] for line in read_metrics(tmp_path))
    # The epoch's own two readings enclose the phases.
    assert sum(phase["seconds"]["mean"] for phase in summary["timing"].values()) == epoch - 2 > 10


@pytest.mark.parametrize("schedule", PHASES)
def test_an_epoch_has_the_same_collectives_on_and_off_and_off_reads_no_phase_clock(ranks, graph, tmp_path, schedule):
    flags = [*graph, "--schedule", schedule, "--grid", "2x2", "--epochs", 2, "--out", tmp_path, "--overwrite"]
    (plain, off), (timed, on) = (ranks.run(4, train_by_ticks, [*flags, *switch])[0] for switch in ([], ["--timing"]))
    assert "timing" in timed and "timing" not in plain
    assert off[-1] - off[0] == on[-1] - on[0] > 0
    assert len(off) == 4 < len(on)  # the start and end of each epoch


@pytest.mark.parametrize("schedule", PHASES)
def test_runs_repeat_from_the_start_and_report_the_median(ranks, graph, tmp_path, schedule):
    flags = [*graph, "--schedule", schedule, "--epochs", 3]
    train_on(ranks, 1, tmp_path / "once", *flags)
    summary = train_on(ranks, 1, tmp_path / "thrice", *flags, "--runs", 3)
    assert read_losses(tmp_path / "thrice") == read_losses(tmp_path / "once")
    assert len(set(summary["runs"])) == 3
    assert summary["epoch_seconds"] == median(summary["runs"])


def test_the_table_shows_each_phase_and_their_total(graph, tmp_path, capsys):
    flags = [*graph, "--schedule", "classic", "--epochs", 1, "--timing", "--out", tmp_path]
    phases = train(LocalCommunicator(), parse_config(list(map(str, flags)))).summary["timing"]
    rows = capsys.readouterr().out.partition("\nphases")[2].splitlines()[1:]
    assert [row.strip().split("  ")[0] for row in rows] == [*phases, "total"]
