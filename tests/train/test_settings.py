"""A run has the settings that it records: none is ignored, and none is lost on the way to a later job."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from dgcn.config.parser import make_parser
from dgcn.errors import UsageError
from dgcn.train.config import parse_config
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.runs import (
    attempt,
    attempt_here,
    checkpoint_files,
    crash,
    ending_of,
    learned,
    predict_on,
    snapshot,
)
from tests.support.tables import Tables, read_record

TABLES = Tables.draw(noise=3)
SMALL = ["--hidden", 8, "--epochs", 6]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return TABLES.store(tmp_path_factory.mktemp("graph"))


def test_the_parser_and_the_options_have_the_same_defaults():
    parsed, flags = (
        vars(make_parser().parse_args(["--graph", "synthetic"])),
        parse_config(["--graph", "synthetic"]).flags(),
    )
    assert flags == {name: value for name, value in parsed.items() if name != "config"}


def _resume_where_only_rank_0_sees_the_run(world, run, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(run.parent if world.rank == 0 else run / "checkpoints")
        return attempt_here(world, ["--resume", "--out", run.name, *flags], {})


def test_resume_takes_the_runs_own_settings(ranks, graph, tmp_path):
    own = "--model appnp --hops 3 --optimizer sgd --momentum 0.9 --lr 0.3 --dropout 0.1 --lr-schedule cosine --seed 5"
    flags = [*graph, *SMALL, *own.split(), "--double-buffer", "--grid", "1x2", "--checkpoint-every", 2]
    train_on(ranks, 2, tmp_path / "whole", *flags)
    attempt(ranks, 2, tmp_path / "broken", *flags, after={3: crash})
    other_grid = shutil.copytree(tmp_path / "broken", tmp_path / "other")
    endings = ranks.run(2, _resume_where_only_rank_0_sees_the_run, tmp_path / "broken", ["--momentum", "0.9"])
    assert [ending.error for ending in endings] == [None, None] and "have changed" not in endings[0].output
    assert learned(tmp_path / "broken") == learned(tmp_path / "whole")
    assert snapshot(tmp_path / "broken")["config.json"] == snapshot(tmp_path / "whole")["config.json"]
    train_on(ranks, 3, other_grid, "--resume")
    assert read_losses(other_grid) == pytest.approx(read_losses(tmp_path / "whole"), abs=1e-5)


def test_resume_takes_the_graph_under_its_other_name(ranks, tmp_path):
    attempt(
        ranks,
        1,
        tmp_path / "run",
        *TABLES.files(tmp_path),
        "--directed",
        *SMALL,
        "--checkpoint-every",
        1,
        after={3: crash},
    )
    store = TABLES.store(tmp_path / "moved", {"directed": True})
    assert train_on(ranks, 2, tmp_path / "run", "--resume", *store)["epochs"] == 6


def test_resume_refuses_what_it_could_only_ignore(ranks, graph, tmp_path):
    run = tmp_path / "run"
    train_on(ranks, 1, run, *graph, *SMALL)
    before = snapshot(run)
    for flags, cause in (
        (["--lr", 0.1], "has finished, so nothing would come of this"),
        (["--epochs", 9, "--init-from", run], "--init-from was None"),
        (["--epochs", 9, "--init", "uniform"], "--init was glorot"),
    ):
        assert cause in attempt(ranks, 2, run, "--resume", *flags).error
    assert snapshot(run) == before
    assert "name a graph" in attempt(ranks, 2, tmp_path / "none", "--resume").error


def test_more_epochs_without_evaluation_give_the_last_weights(ranks, graph, tmp_path):
    train_on(ranks, 2, tmp_path, *graph, *SMALL)
    assert train_on(ranks, 2, tmp_path, "--resume", "--epochs", 12, "--eval-every", 0)["best_epoch"] is None
    last = load_file(checkpoint_files(tmp_path)[-1])
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert name.startswith("scaling.") or tensor.equal(last[f"model/{name}"])


@pytest.mark.parametrize(
    "flags", ["--optimizer sgd --momentum 0.9 --lr 1e18", "--lr 1e18 --double-buffer --eval-every 0"]
)
def test_a_lower_rate_recovers_from_divergence(ranks, graph, tmp_path, flags):
    first = attempt(ranks, 2, tmp_path, *graph, "--hidden", 8, "--epochs", 50, "--checkpoint-every", 1, *flags.split())
    assert "Resume with a lower --lr" in first.error
    second = attempt(ranks, 2, tmp_path, "--resume", "--lr", 0.05)
    assert second.error is None and "goes on from the first weights" in second.output
    assert read_losses(tmp_path)[-1] < 0.7


def test_a_late_divergence_goes_back_to_the_best_weights(ranks, graph, tmp_path):
    sound = train_on(ranks, 2, tmp_path, *graph, "--hidden", 8, "--epochs", 30, "--checkpoint-every", 1)
    assert "Resume with a lower --lr" in attempt(ranks, 2, tmp_path, "--resume", "--epochs", 40, "--lr", 1e25).error
    ending = attempt(ranks, 2, tmp_path, "--resume", "--lr", 0)
    assert f"goes on from those of epoch {sound['best_epoch']}" in ending.output
    assert read_metrics(tmp_path)[-1]["val_loss"] == pytest.approx(sound["val_loss"])


def test_the_update_that_is_held_at_the_end_is_scored(ranks, graph, tmp_path):
    flags = [*graph, "--hidden", 8, "--epochs", 1, "--metric", "loss"]
    held = train_on(ranks, 2, tmp_path / "held", *flags, "--double-buffer")
    assert held["test_loss"] == pytest.approx(train_on(ranks, 2, tmp_path / "plain", *flags)["test_loss"])


def test_a_run_keeps_its_reducers_options_under_other_defaults(ranks, graph, tmp_path):
    first = tmp_path / "first"
    train_on(ranks, 2, first, *graph, *SMALL, "--reducer", "powersgd")
    assert "rank=4" in read_record(first)["identity"]["reducer_options"]
    (first / "run.json").write_text((first / "run.json").read_text().replace("rank=4", "rank=3"))
    assert "rank=3" in train_on(ranks, 2, tmp_path / "again", "--config", first)["reducer"]["spec"]
    assert "rank=3" in train_on(ranks, 2, tmp_path / "again", "--resume", "--epochs", 8)["reducer"]["spec"]


def test_a_run_is_repeated_on_its_own_data_or_not_at_all(ranks, tmp_path):
    files, first = TABLES.files(tmp_path), tmp_path / "first"
    train_on(ranks, 2, first, *files, *SMALL)
    TABLES.write(tmp_path, rows=range(200))
    assert "has changed since" in attempt(ranks, 2, tmp_path / "again", "--config", first).error
    assert predict_on(ranks, 1, first, tmp_path / "out.csv").error is None
    train_on(ranks, 2, tmp_path / "again", "--config", first, "--graph", read_record(first)["store"])
    assert learned(tmp_path / "again") == learned(first)
    assert train_on(ranks, 1, tmp_path / "new", "--config", first, *files[:2])["graph"]["num_vertices"] == 200


def test_a_run_is_not_repeated_from_other_starting_weights(ranks, graph, tmp_path):
    train_on(ranks, 1, tmp_path / "origin", *graph, *SMALL)
    train_on(ranks, 1, tmp_path / "first", *graph, *SMALL, "--init-from", tmp_path / "origin")
    train_on(ranks, 1, tmp_path / "again", "--config", tmp_path / "first")
    assert learned(tmp_path / "again") == learned(tmp_path / "first")
    train_on(ranks, 1, tmp_path / "origin", "--resume", "--epochs", 30)
    assert "have changed since" in attempt(ranks, 2, tmp_path / "third", "--config", tmp_path / "first").error


def test_a_run_from_before_aggr_keeps_its_mean(ranks, graph, tmp_path):
    train_on(ranks, 1, tmp_path / "old", *graph, *SMALL, "--model", "sage")
    record = read_record(tmp_path / "old")
    del record["identity"]["aggr"]
    (tmp_path / "old" / "run.json").write_text(json.dumps(record))
    flags = [*graph, *SMALL, "--model", "sage", "--init-from", tmp_path / "old"]
    assert "--aggr was mean and is now max" in attempt(ranks, 1, tmp_path / "new", *flags, "--aggr", "max").error
    assert attempt(ranks, 1, tmp_path / "new", *flags).error is None


def test_attention_flags_are_checked_and_its_dropout_is_no_part_of_the_weights():
    def options(flags):
        return parse_config(["--graph", "synthetic", *flags.split()]).model

    with pytest.raises(UsageError, match=r"--heads 3 does not divide --hidden 64, .* take --hidden 63 or 66"):
        options("--model gatv2 --hidden 64 --heads 3")
    with pytest.raises(UsageError, match="--attention-dropout applies to --model gat or gatv2 or transformer"):
        options("--attention-dropout 0.5")
    assert options("--model gat --attention-dropout 0.5").architecture() == options("--model gat").architecture()


def test_a_weighted_run_needs_weights_to_predict(ranks, tmp_path):
    weighted, plain = TABLES.store(tmp_path / "a", {"weight_column": "weight"}), TABLES.store(tmp_path / "b")
    for model in ("gcn", "sage"):
        train_on(ranks, 1, tmp_path / model, *weighted, *SMALL, "--model", model)
    for flags in (plain, [*TABLES.files(tmp_path / "c"), "--ignore-weights"]):
        assert "trained on weighted edges" in predict_on(ranks, 2, tmp_path / "gcn", tmp_path / "a.csv", *flags).error
    assert predict_on(ranks, 2, tmp_path / "gcn", tmp_path / "a.csv", *TABLES.files(tmp_path / "c")).error is None
    assert predict_on(ranks, 2, tmp_path / "sage", tmp_path / "a.csv", *plain).error is None
    with pytest.raises(UsageError, match="--model sage has no use for edge weights"):
        parse_config(["--edges", "edges.csv", "--weight-column", "weight", "--model", "sage"])


def test_the_summary_has_what_the_data_decided(ranks, tmp_path):
    graph = TABLES.store(tmp_path, {"data_seed": 7, "directed": True})
    config = train_on(ranks, 1, tmp_path / "run", *graph, "--epochs", 0)["config"]
    decided = {"directed": True, "data_seed": 7, "split_fractions": "0.6,0.2,0.2", "task": "multiclass"}
    assert {name: config[name] for name in decided} == decided


CHANGES = """
--graph synthetic | --edges other.csv | --features other.npy | --labels labels.npy | --splits splits.npy | --no-directed
| --reverse | --duplicates sum | --ignore-weights | --num-vertices 300 | --id-base 1 | --source-column 1
| --target-column 0 | --weight-column 0 | --id-column a | --label-column a | --feature-columns a,b | --split-column a
| --header labels | --no-header | --delimiter ; | --decimal comma | --normalize-features | --divide-features
| --standardize | --impute zero | --categorical flag | --feature-lists indices | --task regression
| --random-features 4 | --random-labels 4 | --split-fractions 0.3,0.3,0.3 | --data-seed 1
| --model gin | --layers 3 | --hidden 5 | --dropout 0.1 | --input-dropout 0.3 | --norm batch | --residual | --hops 2
| --alpha 0.3 | --theta 1 | --activation none | --no-normalize-adjacency | --no-bias | --init uniform | --split 1
| --metric macro_f1 | --class-weights 1,2,3 | --positive-class x | --no-rescale | --optimizer sgd | --lr 0.1
| --momentum 0.5 | --weight-decay 0.1 | --reducer topk:k=2 | --double-buffer | --aggregate-every 2 | --flush-every 2
| --dtype bf16 | --activation-bits 4 | --epochs 2 | --seed 1 | --eval-every 2 | --lr-schedule linear | --lr-warmup 3
| --edge-dropout 0.3 | --attention-dropout 0.3 | --heads 2 | --aggr max
| --embedding-dim 3 | --decoder mlp | --loss bpr | --negatives 2 | --batch-size 50 | --bipartite | --time-column 2
| --id-side source | --init-from origin | --preset cagnet | --config settings.json
"""
"""One other value for each flag that bears on what is learned."""
ELSEWHERE = {
    "where and how fast": "root order memory nproc device backend threads timeout gpus_per_node grid schedule kernel "
    "overlap cuda_graph recompute bucket_mib buckets_in_flight backward_overlap",
    "what is written or checked": "out overwrite resume checkpoint_every tensorboard quiet timing runs help "
    "list_reducers check_replicas_every time_reduction_every",
    "only for faulty files": "text_ids unknown_vertices missing_label",
    "only for files of other layouts": "comment skip_lines encoding edge_layout array features_from_edges",
    "only for text that is no plain table": "feature_layout label_layout",
    "only for runs of format 1": "legacy",
    "only in longer or compressed runs": "patience dense_warmup pack_kib",
}
"""These leave an exact run's result alone on purpose, and other tests show what they do."""


def test_no_flag_escapes_the_next_test():
    parser = make_parser()
    tried = {parser._option_string_actions[change.split()[0]].dest for change in CHANGES.split("|")}
    assert tried | set(" ".join(ELSEWHERE.values()).split()) == {action.dest for action in parser._actions}


def _outcomes(world, folder, base):
    """Stores are written in this process, which saves a second for each flag."""
    from dgcn.partition.build import write_store
    from dgcn.partition.ready import ready_store

    def ensure_store(request, *, schema, **_):
        path = folder / f"store-{world.rank}"
        return ready_store(request, None, schema) or write_store(request, path, schema=schema)

    outcomes = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("dgcn.train.preparation.ensure_store", ensure_store)
        patch.setattr("os.fsync", lambda descriptor: None)
        for number, change in enumerate(["", *map(str.strip, CHANGES.split("|"))]):
            out = f"run{number}" if change else "origin"
            argv = ["--config", str(base), *change.split(), "--out", out]
            if change.startswith("--config"):
                argv = argv[2:]
            error = ending_of(parse_config, argv).error or attempt_here(world, argv, {}).error
            outcomes[change] = error or (world.rank == 0 and learned(Path(out)))
    return outcomes


@pytest.mark.parametrize("stored", [False, True])
def test_every_flag_changes_the_run_or_is_refused(ranks, tmp_path, stored):
    rng = np.random.default_rng(0)
    gaps = np.where(rng.random(240) < 0.2, np.nan, rng.normal(3, 1, 240).round(3))
    reading = {"weight_column": "weight", "impute": "mean", "directed": True}
    columns = {"name": int, "gaps": gaps, "flag": rng.integers(3, size=240)}
    data = TABLES.write(tmp_path, **columns) | reading
    if stored:
        data = {"graph": str(TABLES.store(tmp_path, reading, **columns)[1])}
    with open(tmp_path / "edges.csv", "a") as edges:
        edges.write("{},{},{}\n".format(*TABLES.edges[1], 1 + sum(TABLES.edges[1]) % 5))
    (tmp_path / "other.csv").write_text("source,target,weight\n0,1,2\n")
    for name, values in (("other", rng.normal(size=(240, 3))), ("labels", TABLES.group[::-1])):
        np.save(tmp_path / f"{name}.npy", values)
    np.save(tmp_path / "splits.npy", rng.integers(1, 4, 240))
    base = {**data, "hidden": 8, "epochs": 3}
    (tmp_path / "base.json").write_text(json.dumps(base))
    (tmp_path / "settings.json").write_text(json.dumps(base | {"seed": 9}))
    outcomes = ranks.run(2, _outcomes, tmp_path, tmp_path / "base.json")[0]
    usual = outcomes.pop("")
    assert isinstance(usual, dict)
    assert [change for change, outcome in outcomes.items() if outcome == usual] == []
    assert sum(isinstance(outcome, dict) for outcome in outcomes.values()) > 35
