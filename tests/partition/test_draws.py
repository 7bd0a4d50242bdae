"""What is drawn for a vertex follows from its id, whatever else the files hold."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dgcn.partition.id_keys import id_keys
from tests.partition.helpers import table

IDS = st.one_of(st.integers(-(2**63), 2**63 - 1), st.integers(0, 60), st.text("abcé7", min_size=1, max_size=5))
ANCHORS = [1000, 1001, 1002]


def drawn(folder, ids, **flags):
    """Each id's role, features and label."""
    ids = [*ANCHORS, *ids]
    flags.setdefault("labels", table([(name, "xy"[row % 2]) for row, name in enumerate(ids)], ["id", "label"]))
    flags = {name: value for name, value in flags.items() if value is not None}
    edges = table([(name, ANCHORS[0]) for name in ids], ["source", "target"])
    graph = folder.graph(edges=edges, text_ids=True, random_features=5, **flags)
    rows = zip(graph.splits[:, 0].tolist(), graph.features.tolist(), graph.labels.tolist(), strict=True)
    return dict(zip(map(str, graph.ids), rows, strict=True))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(ids=st.lists(IDS, min_size=8, max_size=30, unique_by=str), data=st.data())
def test_adding_removing_or_reordering_vertices_changes_no_role_and_no_feature(folder, ids, data):
    ids = [name for name in ids if str(name) not in map(str, ANCHORS)]
    first, second = (data.draw(st.permutations(ids))[: data.draw(st.integers(4, len(ids)))] for _ in range(2))
    before, after = drawn(folder, first), drawn(folder, second)
    for name in before.keys() & after.keys():
        assert before[name][:2] == after[name][:2]


def test_random_labels_follow_the_id_too(folder):
    before, after = (drawn(folder, range(first, 40), labels=None, random_labels=9) for first in (0, 1))
    assert after == {name: row for name, row in before.items() if name != "0"}
    assert len({row[2] for row in after.values()}) == 9


def test_distinct_ids_have_distinct_keys():
    words = [f"{a}{b}{c}" for a in ("", "0", "v") for b in ("", "ab", "ba") for c in range(3000)]
    assert len(np.unique(id_keys(pa.array(words, pa.large_string())))) == len(words)


@pytest.mark.parametrize("spell", [int, "user-{}".format])
def test_the_shares_are_as_asked_and_the_seed_draws_others(folder, spell):
    count = 4000
    labels = table([(spell(row), "" if row < 9 else "xy"[row % 2]) for row in range(count)], ["id", "label"])
    flags = {"edges": table([(spell(0), spell(1))], ["source", "target"]), "labels": labels, "random_features": 1}
    roles = folder.graph(**flags).splits[:, 0]
    assert not roles[:9].any()
    assert np.bincount(roles[9:]) / count == pytest.approx([0, 0.6, 0.2, 0.2], abs=0.025)
    assert np.array_equal(roles, folder.graph(**flags, order="random").splits[:, 0])
    assert np.mean(roles == folder.graph(**flags, data_seed=1).splits[:, 0]) == pytest.approx(0.44, abs=0.03)
    others = folder.graph(**flags, split_fractions="0.1,0,0.5").splits[:, 0]
    assert np.bincount(others) / count == pytest.approx([0.4, 0.1, 0, 0.5], abs=0.025)
