"""No weights are scored on vertices that they have seen."""

import shutil

import numpy as np
import pytest

from tests.support.commands import train_on
from tests.support.runs import attempt, crash, learned, predict_on, read_rows, read_summary
from tests.support.tables import Tables

TABLES = Tables.draw(noise=3)
SMALL = ["--hidden", 8, "--epochs", 4]
SPLITS = {f"split{k}": np.random.default_rng(k).choice(["train", "val", "test"], 240) for k in range(3)}


def predictions(ranks, run, *flags):
    out = run.with_suffix(".csv")
    assert predict_on(ranks, 2, run, out, "--with-labels", *flags).error is None
    return read_rows(out)


def roles(ranks, run, *flags):
    rows = predictions(ranks, run, *flags)
    return {role: {row["id"] for row in rows if row["split"] == role} for role in ("train", "val", "test")}


def members(split, *names):
    return {f"v{row}" for row in np.flatnonzero(np.isin(SPLITS[f"split{split}"], names))}


def test_removing_a_vertex_moves_no_other(ranks, tmp_path):
    train_on(ranks, 2, tmp_path / "first", *TABLES.store(tmp_path / "all"), *SMALL)
    fewer = TABLES.files(tmp_path / "fewer", rows=range(239, 0, -1))
    summary = train_on(ranks, 3, tmp_path / "second", *fewer, *SMALL, "--init-from", tmp_path / "first")
    before, after = roles(ranks, tmp_path / "first"), roles(ranks, tmp_path / "second")
    assert after == {role: ids - {"v0"} for role, ids in before.items()} and len(after["test"]) > 30
    assert summary["withheld"] == {"val": 0, "test": 0}


@pytest.fixture(scope="module")
def split(ranks, tmp_path_factory):
    """A graph with three splits, and a run on the first."""
    folder = tmp_path_factory.mktemp("split")
    flags = [*TABLES.store(folder, **SPLITS), *SMALL]
    train_on(ranks, 2, folder / "run", *flags)
    return flags, folder / "run"


@pytest.mark.parametrize(("origin", "size", "more"), [("", 3, []), ("model.safetensors", 4, ["--schedule", "classic"])])
def test_another_split_scores_only_what_is_new_to_the_weights(ranks, split, tmp_path, origin, size, more):
    (flags, first), run = split, tmp_path / "second"
    summary = train_on(ranks, size, run, *flags, *more, "--split", 1, "--init-from", first / origin)
    val, test = members(1, "val") - members(0, "train"), members(1, "test") - members(0, "train", "val")
    assert roles(ranks, run) == {"train": members(1, "train"), "val": val, "test": test}
    assert summary["withheld"] == {"val": len(members(1, "val") - val), "test": len(members(1, "test") - test)}
    right = [row["prediction"] == row["label"] for row in predictions(ranks, run) if row["id"] in test]
    assert summary["test_accuracy"] == pytest.approx(np.mean(right))


def test_what_was_seen_is_handed_on_and_outlives_its_run(ranks, split, tmp_path):
    flags, first = split[0], shutil.copytree(split[1], tmp_path / "first")
    second = [*flags, "--split", 1, "--init-from", first, "--checkpoint-every", 1]
    train_on(ranks, 2, tmp_path / "whole", *second)
    attempt(ranks, 2, tmp_path / "second", *second, after={2: crash})
    shutil.rmtree(first)
    train_on(ranks, 2, tmp_path / "second", "--resume")
    assert learned(tmp_path / "second") == learned(tmp_path / "whole")
    train_on(ranks, 1, tmp_path / "third", *flags, "--split", 2, "--init-from", tmp_path / "second")
    assert roles(ranks, tmp_path / "third")["val"] == members(2, "val") - members(1, "train") - members(0, "train")


@pytest.mark.parametrize(("damage", "cause"), [(None, "lists the vertices that trained"), (900, "is damaged")])
def test_weights_without_a_sound_list_are_refused(ranks, split, tmp_path, damage, cause):
    file = shutil.copytree(split[1], tmp_path / "first") / "seen.safetensors"
    content = bytearray(file.read_bytes())
    file.unlink()
    if damage:
        content[damage] ^= 1
        file.write_bytes(content)
    assert cause in attempt(ranks, 2, tmp_path / "second", *split[0], "--init-from", file.parent).error


def test_a_copy_of_the_weights_brings_its_past_along(ranks, split, tmp_path):
    (flags, first), copy = split, shutil.copy(split[1] / "model.safetensors", tmp_path / "copy.safetensors")
    withheld = len(members(1, "val") & members(0, "train"))
    assert train_on(ranks, 2, tmp_path / "a", *flags, "--split", 1, "--init-from", copy)["withheld"]["val"] == withheld
    other = [*TABLES.store(tmp_path, rows=range(200)), *SMALL, "--init-from", copy]
    assert "put the seen.safetensors of its run beside it" in attempt(ranks, 2, tmp_path / "b", *other).error
    shutil.copy(first / "seen.safetensors", tmp_path)
    train_on(ranks, 2, tmp_path / "b", *other)
    assert roles(ranks, tmp_path / "b")["test"] <= members(0, "test")


def test_renumbered_vertices_are_known_by_their_features(ranks, tmp_path):
    train_on(ranks, 1, tmp_path / "first", *TABLES.store(tmp_path / "all", name=int), *SMALL)
    shifted = TABLES.files(tmp_path / "shifted", rows=range(1, 240), name=lambda row: row - 1)
    train_on(ranks, 2, tmp_path / "second", *shifted, *SMALL, "--init-from", tmp_path / "first")
    before, after = roles(ranks, tmp_path / "first"), roles(ranks, tmp_path / "second")
    assert after["test"] and {str(int(name) + 1) for name in after["test"]} <= before["test"]


def test_predict_shows_only_splits_that_mean_something_for_the_run(ranks, split, tmp_path):
    run, drawing = tmp_path / "run", ["--split-fractions", "0.5,0.1,0.4", "--data-seed", 4]
    train_on(ranks, 1, run, *TABLES.files(tmp_path / "own"), *drawing, *SMALL)
    assert roles(ranks, run, *TABLES.files(tmp_path / "moved")) == roles(ranks, run)
    for other in (TABLES.files(tmp_path / "files", rows=range(200)), TABLES.store(tmp_path / "store", rows=range(200))):
        assert not any(roles(ranks, run, *other).values())
    assert "draws no splits" in predict_on(ranks, 1, run, tmp_path / "a.csv", "--split-fractions", "0.8,0.1,0.1").error
    given = roles(ranks, split[1], *TABLES.files(tmp_path / "given", split=SPLITS["split1"]))
    assert given["test"] == members(1, "test") - members(0, "train", "val")


def test_generated_features_serve_a_file_in_another_order_with_more_vertices(ranks, tmp_path):
    files = TABLES.write(tmp_path, a=None, b=None, c=None)
    train_on(ranks, 2, tmp_path / "run", "--edges", files["edges"], "--labels", files["features"], *SMALL)
    assert read_summary(tmp_path / "run")["config"]["random_features"] == 128
    header, *lines = (tmp_path / "edges.csv").read_text().splitlines()
    (tmp_path / "other.csv").write_text("\n".join([header, "a,b,1", *reversed(lines)]))
    before, after = (
        {row["id"]: float(row["probability_x"]) for row in predictions(ranks, tmp_path / "run", *flags)}
        for flags in (
            ["--output", "probabilities"],
            ["--output", "probabilities", "--edges", tmp_path / "other.csv", "--labels", files["features"]],
        )
    )
    assert {name: after[name] for name in before} == pytest.approx(before, abs=1e-5)
