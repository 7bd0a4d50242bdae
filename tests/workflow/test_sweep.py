"""`dgcn sweep`."""

import json
import shlex
import statistics
from unittest import mock

import numpy as np
import pytest

from dgcn.errors import UsageError
from dgcn.graph import LocalGraph
from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from dgcn.sweep.__main__ import main
from dgcn.sweep.ending import conclude
from dgcn.sweep.job import run_trials
from dgcn.sweep.ledger import Ledger
from dgcn.sweep.options import parse_sweep
from dgcn.sweep.trials import jobs_of, trials_of
from dgcn.train import stationary
from dgcn.train.recorder import Recorder
from tests.support.commands import train_on
from tests.support.runs import Crash, common_ending, ending_of, learned, read_rows, read_summary, snapshot
from tests.support.tables import Tables
from tests.workflow.support import MODELS

TABLES = Tables.draw(noise=3)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """With three splits, and features that are taken as prepared."""
    folder, rng = tmp_path_factory.mktemp("graph"), np.random.default_rng(0)
    roles = rng.integers(3, size=(3, 240))
    masks = {f"{name}_masks": roles == role for role, name in enumerate(("train", "val", "test"))}
    np.savez(folder / "g.npz", edges=TABLES.edges, node_features=TABLES.signal, node_labels=TABLES.group, **masks)
    return ["--graph", str(write_store(GraphRequest(str(folder / "g.npz")), folder / "store").path), "--epochs", "4"]


def _sweep(world, argv, crash_at):
    """Returns how it ended, with the number of graphs that it laid out."""
    epoch_done, sweep, epochs = Recorder.epoch_done, parse_sweep(argv), iter(range(1, 10**6))

    def counted(*args, **options):
        epoch_done(*args, **options)
        if next(epochs) == crash_at:
            raise Crash

    def run():
        with mock.patch.object(stationary, "LocalGraph", wraps=LocalGraph) as laid_out:
            run_trials(world, sweep, {})
        return laid_out.call_count

    with mock.patch.object(Recorder, "epoch_done", counted):
        return ending_of(run)


def sweep_on(ranks, size, out, graph, flags, crash_at=0):
    return common_ending(ranks.run(size, _sweep, ["--out", str(out), *graph, *shlex.split(flags)], crash_at))


def without_times(run):
    return learned(run), {name: snapshot(run)[name] for name in ("run.json", "config.json", "seen.safetensors")}


@pytest.mark.parametrize(
    ("size", "flags", "graphs"),
    [
        (2, "--hidden 8 --vary split 0 2 --vary seed 0 1 --vary layers 1 3 --activation-bits 8", 1),
        (1, "--hidden 8 --vary model sage mlp --vary input-dropout 0 0.5 --vary lr 0.1 0.01", 4),
        (2, f"--vary model {MODELS}:Net gcn --vary hidden 4 8 --vary reducer dense topk:k=3", 5),
    ],
)
def test_trials_share_their_graph_and_are_the_runs_that_train_gives(ranks, graph, tmp_path, size, flags, graphs):
    ending = sweep_on(ranks, size, tmp_path / "sweep", graph, flags)
    assert (ending.error, ending.result) == (None, graphs)
    trials = json.loads((tmp_path / "sweep/sweep.json").read_text())["trials"]
    assert [trial["status"] for trial in trials.values()] == ["finished"] * 8
    shared = [word for part in flags.split("--")[1:] if not part.startswith("vary") for word in f"--{part}".split()]
    for name, trial in list(trials.items())[1::2]:
        own = [f"--{flag.replace('_', '-')}={value}" for flag, value in trial["settings"].items()]
        train_on(ranks, size, tmp_path / name, *graph, *shared, *own)
        assert without_times(tmp_path / "sweep" / name) == without_times(tmp_path / name), name


def test_each_split_of_a_table_is_rescaled_for_itself(ranks, tmp_path):
    roles = np.random.default_rng(0).choice(["train", "val", "test"], (2, 240))
    graph = [str(word) for word in TABLES.store(tmp_path, {"split_column": "s,t"}, s=roles[0], t=roles[1])]
    assert sweep_on(ranks, 1, tmp_path / "sweep", graph, "--epochs 3 --hidden 4 --vary split all").error is None
    train_on(ranks, 1, tmp_path / "alone", *graph, "--epochs", 3, "--hidden", 4, "--split", 1)
    assert without_times(tmp_path / "sweep/split-1") == without_times(tmp_path / "alone")
    conclude(parse_sweep(["--out", str(tmp_path / "sweep"), "--vary", "split", "all"]))
    assert [row["split_count"] for row in read_rows(tmp_path / "sweep/report.means.csv")] == ["2"]


def test_one_command_gives_means_over_splits_and_seeds(graph, tmp_path, capsys):
    flags = "--vary model gat mlp --vary split all --vary seed 0..1 --hidden 8 --heads 2 --threads 1 --timing"
    assert main(["--out", str(tmp_path), *graph, *flags.split()]) == 0
    printed, rows = capsys.readouterr().out, read_rows(tmp_path / "report.means.csv")
    assert printed.count("taken as undirected") == 1
    assert "Over seeds and splits" in (tmp_path / "report.html").read_text()
    for model, row in zip(("gat", "mlp"), rows, strict=True):
        scores = [read_summary(run)["test_accuracy"] for run in tmp_path.glob(f"model-{model}_*")]
        mean, deviation = statistics.fmean(scores), statistics.stdev(scores)
        assert (row["model"], row["run_count"], row["split_count"], len(scores)) == (model, "6", "3", 6)
        assert [float(row[f"test_accuracy_{part}"]) for part in ("mean", "deviation")] == pytest.approx(
            [mean, deviation]
        )
        assert f"{mean:.4f} ± {deviation:.4f}" in printed and float(row["phase_loss_seconds"]) > 0


def test_it_resumes_and_passes_over_a_trial_that_diverges(ranks, graph, tmp_path):
    flags = "--hidden 8 --optimizer sgd --checkpoint-every 1 --vary lr 0.1 1e30 0.2 0.3"
    assert sweep_on(ranks, 2, tmp_path / "broken", graph, flags, crash_at=7).error == "crash"
    first = snapshot(tmp_path / "broken/lr-0.1")
    for name in ("broken", "whole"):
        assert "lr=1e+30 failed" in sweep_on(ranks, 2, tmp_path / name, graph, flags).output
    assert snapshot(tmp_path / "broken/lr-0.1") == first
    for name in ("lr-0.2", "lr-0.3"):
        assert learned(tmp_path / "broken" / name) == learned(tmp_path / "whole" / name)
    ending = ending_of(conclude, parse_sweep(["--out", str(tmp_path / "broken"), *graph, *flags.split()]))
    assert "1 of 4 trials have not finished" in ending.error and len(read_rows(tmp_path / "broken/report.csv")) == 3
    mixed = sweep_on(ranks, 2, tmp_path / "whole", graph, flags.replace("--hidden 8", "") + " 0.4")
    assert "--hidden was 8 and is now 256" in mixed.error and not (tmp_path / "whole/lr-0.4").exists()


@pytest.mark.parametrize(("metric", "best"), [("accuracy", 0.2), ("loss", 0.1)])
def test_the_best_is_chosen_by_the_mean_validation_score_of_whole_groups(tmp_path, metric, best):
    sweep = parse_sweep(f"--graph g --out {tmp_path} --vary lr 0.1 0.2 0.3 0.4 --vary seed 0 1".split())
    trials, ledger = trials_of(sweep, {}, None), Ledger(sweep)
    ledger.begin(sweep, trials[0])
    scores = [(0.9, 0.5), (0.1, 0.5), (0.7, 0.5), (0.7, 0.5), (0.6, 1), (0.6, 0), (float(metric != "loss"), 0.5), None]
    for trial, pair in zip(trials, scores, strict=True):
        summary = pair and {"metric": metric, "epoch_seconds": 1, f"val_{metric}": pair[0], f"test_{metric}": pair[1]}
        ledger.note(trial, summary)
    ledger.conclude()
    assert [group["settings"] for group in Ledger(sweep).content["best"]] == [{"lr": best}]


def names(flags):
    sweep = parse_sweep(["--out", "x", "--graph", "g", *shlex.split(flags)])
    return [trial.name for job in jobs_of(sweep) for trial in trials_of(sweep, job, lambda request: 2)]


def test_folders_are_named_after_the_values_and_not_after_where_files_lie():
    assert names("--vary model gcn gat --vary heads 1 2") == ["model-gcn", "model-gat_heads-1", "model-gat_heads-2"]
    assert names("--vary residual on off --vary lr 0.1 1e-1") == ["residual-true_lr-0.1", "residual-false_lr-0.1"]
    found = names("--vary reducer /home/alice/mine.py:Mine /home/bob/mine.py:Mine ../../x.py:X")
    assert len(set(found)) == 3 and found[0].startswith("reducer-mine.py-Mine-") and "/" not in "".join(found)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "something to vary"),
        ("--vary hiden 1", "did you mean 'hidden'"),
        ("--vary lr", "needs values"),
        ("--vary lr fast", "takes a finite number"),
        ("--vary lr 1 --lr 2", "given twice"),
        ("--vary out a b", "cannot vary --out"),
        ("--vary seed 0..999999999999", "is not a range"),
        ("--vary seed 0..999 --vary hidden 1..999", "at most 10,000"),
        ("--vary model gcn sage --heads 2", "--heads applies to"),
        ("--model gat --vary hidden 8 10", "hidden=10: --heads 4 does not divide"),
        ("--vary nproc 1 2 --launcher srun", "where the count goes"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_any_trial(flags, cause):
    with pytest.raises(UsageError, match=cause):
        names(flags)


@pytest.mark.cluster
def test_rank_counts_give_speed_up_and_efficiency(graph, tmp_path):
    assert main(["--out", str(tmp_path), *graph, "--hidden", "8", "--vary", "nproc", "1", "2", "--quiet"]) == 0
    one, two = (read_summary(tmp_path / f"nproc-{count}") for count in (1, 2))
    assert two["world_size"] == 2 and one["test_loss"] == pytest.approx(two["test_loss"], 1e-4)
    speed_up = one["epoch_seconds"] / two["epoch_seconds"]
    found = [
        float(row[name]) for row in read_rows(tmp_path / "report.means.csv") for name in ("speed_up", "efficiency")
    ]
    assert found == pytest.approx([1, 1, speed_up, speed_up / 2])
    assert "speed-up against rank count" in (tmp_path / "report.html").read_text()


def test_a_launcher_gets_each_rank_count_and_its_failure_is_reported(graph, tmp_path, capfd):
    launcher = "sh -c 'echo started on {ranks}; exit 3'"
    assert main(["--out", str(tmp_path), *graph, "--vary", "nproc", "2", "4", "--launcher", launcher]) == 1
    printed = capfd.readouterr()
    assert printed.out == "started on 2\nstarted on 4\n" and "2 of the sweep's jobs failed" in printed.err
