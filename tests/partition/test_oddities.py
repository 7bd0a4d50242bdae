"""Results that are rarely meant get a warning, and ordinary graphs get none."""

import numpy as np
import pytest

from dgcn.partition.__main__ import main
from tests.partition.helpers import table
from tests.support.runs import attempt

COUNT = 60
RING = np.array([np.arange(COUNT), np.roll(np.arange(COUNT), -1)])
NOISE = np.random.default_rng(0).normal(size=(COUNT, 2)).round(3)
CLASSES = np.arange(COUNT) % 3
SHUFFLED = np.random.default_rng(1).permutation(COUNT)
PLAIN = {"edges": RING, "features": NOISE, "labels": CLASSES}


def beside_noise(*columns):
    return np.column_stack([NOISE, *columns])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"features": np.eye(COUNT)},
        {"features": beside_noise(np.ones(COUNT), np.r_[CLASSES[:-1], 0])},
        {"split_fractions": "0.5,0.5,0"},
        {"edges": RING[:, : COUNT // 2]},
    ],
)
def test_an_ordinary_graph_has_no_warning(folder, changes):
    assert folder.store(**PLAIN | changes).warnings == []


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"labels": np.arange(COUNT) % 50}, "60 labelled vertices have 50 classes"),
        ({"features": beside_noise(np.arange(COUNT) + 1), "standardize": True}, "feature 2 is the vertex's row number"),
        (
            {"features": table(zip(SHUFFLED, range(COUNT), strict=True), ("id", "n")), "id_base": 0},
            "feature 'n' is the vertex's row number",
        ),
        ({"features": beside_noise(10 - 2 * CLASSES), "memory": "64K"}, "feature 2 repeats the label"),
        ({"features": beside_noise(np.eye(3)[CLASSES])}, "feature 2 (like 2 more) repeats the label"),
        ({"labels": NOISE[:, 1], "task": "regression"}, "feature 1 repeats the label"),
        ({"edges": RING[:, :20]}, "39 of the 60 vertices are isolated"),
        ({"splits": np.repeat([1, 3], COUNT // 2)}, "the validation set is empty"),
        ({"splits": np.array([CLASSES + 1, CLASSES % 2 + 1]).T}, "the test set of split 1 is empty"),
    ],
)
def test_what_is_rarely_meant_gets_one_warning(folder, changes, warning):
    (found,) = folder.store(**PLAIN | changes).warnings
    assert found.startswith(warning)


def test_quiet_commands_warn_of_a_store_that_they_did_not_write(folder, ranks, capsys):
    path = folder.store(**PLAIN | {"features": beside_noise(CLASSES)}).path
    assert main(["--graph", str(path), "--quiet"]) == 0
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("warning: feature 2 repeats the label")
    trained = attempt(ranks, 2, folder.path / "run", "--graph", path, "--epochs", 1, "--quiet")
    assert trained.output.count("warning: feature 2 repeats the label") == 1
