"""Held-out edges and two sides, from the files that people have to a store."""

import numpy as np
import pandas as pd
import pytest
import torch

from dgcn.errors import DataError, UsageError
from dgcn.partition import GraphRequest
from dgcn.partition.build import write_store
from dgcn.partition.source import HELD_OUT
from dgcn.partition.tables.words import are_two_kinds
from tests.partition.helpers import Dense, Folder

EDGES = np.unique(np.sort(np.random.default_rng(0).integers(0, 80, (700, 2))), axis=0)
EDGES = np.random.default_rng(1).permutation(EDGES[EDGES[:, 0] != EDGES[:, 1]])
OTHERS = np.array([pair for pair in np.ndindex(9, 80) if pair[0] < pair[1] and list(pair) not in EDGES.tolist()])


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def table(rows, header="source,target"):
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)])


def pairs(rows):
    return {tuple(row) for row in np.asarray(rows).tolist()}


def lists_of(store):
    """In the user's ids, with the edges that carry messages as train."""
    graph = Dense.of(store)
    lists = {name: store.read_pairs(name) for name in HELD_OUT} | {"train": np.stack(graph.adjacency.T.nonzero())}
    return {name: pairs(np.array(graph.ids)[found.T]) for name, found in lists.items()}


def both_ways(found):
    return found | {pair[::-1] for pair in found}


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_edges_leave_in_both_directions(folder, directed):
    listed = np.concatenate([EDGES, EDGES[:300, ::-1], EDGES[:50], [[5, 5]]])
    store = folder.store(edges=table(listed), task="link", directed=directed)
    lists = lists_of(store)
    train, val, test = (both_ways(lists[name]) for name in ("train", "val_edges", "test_edges"))
    assert not (train & val or train & test or val & test) and (5, 5) in train
    kept = lists["train"] | lists["val_edges"] | lists["test_edges"]
    assert kept == pairs(listed) if directed else both_ways(kept) == both_ways(pairs(listed))
    assert [len(part) / 2 / len(EDGES) for part in (val, test)] == pytest.approx([0.05, 0.1], abs=0.03)
    for split in ("val", "test"):
        assert store.count_pairs(f"{split}_negatives") == len(lists[f"{split}_edges"])
        assert not any(a == b or (a, b) in both_ways(kept) for a, b in lists[f"{split}_negatives"])


def test_an_edges_role_follows_from_its_ids_and_the_seed_alone(folder):
    whole = folder.store(edges=table(EDGES), task="link")
    assert folder.store(edges=table(EDGES[::-1, ::-1]), task="link", memory="64K").facts == whole.facts
    some = EDGES[(EDGES % 7).all(1)]
    assert lists_of(folder.store(edges=table(some), task="link"))["test_edges"] == lists_of(whole)[
        "test_edges"
    ] & pairs(some)
    assert (
        lists_of(folder.store(edges=table(EDGES), task="link", data_seed=1))["test_edges"]
        != lists_of(whole)["test_edges"]
    )
    plain = folder.store(edges=table(EDGES))
    for again in (folder.store(graph=plain.path, task="link"), folder.store(graph=whole.path, order="random")):
        assert again.facts == whole.facts and lists_of(again) == lists_of(whole)
    for flags in ({"split_fractions": "0.5,0.2,0.3"}, {"schema": plain.schema}):
        with pytest.raises(UsageError, match="start from the original files"):
            folder.store(graph=whole.path, **flags)


GIVEN = {"valid": EDGES[:30], "valid_neg": OTHERS[:20], "test": EDGES[30:70], "test_neg": OTHERS[20:60]}


@pytest.mark.parametrize("form", ["tables", "arrays", "ogb", "one file"])
def test_splits_in_files_are_taken_as_they_are(folder, form):
    flags = {"edges": table(EDGES[15:]), "splits": folder.path / "split"}  # Some held-out edges are listed there too.
    if form == "tables":
        for name, rows in GIVEN.items():
            folder.file(table(rows), f"split/{name}.csv")
    elif form == "ogb":
        flags = {"graph": folder.file("80\n", "ogbl_x/raw/num-node-list.csv").parents[1]}
        np.savetxt(flags["graph"] / "raw/edge.csv", EDGES[70:], "%d", ",")
        (split := flags["graph"] / "split/target").mkdir(parents=True)
        for name in ("valid", "test"):
            torch.save({"edge": GIVEN[name], "edge_neg": GIVEN[f"{name}_neg"]}, split / f"{name}.pt")
    elif form == "arrays":
        flags["splits"] = {name: rows.T for name, rows in GIVEN.items()}
    else:
        flags = {"graph": folder.file({"train": EDGES[70:], **GIVEN})}
    expected = dict(zip(HELD_OUT, map(pairs, GIVEN.values()), strict=True)) | {"train": both_ways(pairs(EDGES[70:]))}
    assert lists_of(folder.store(task="link", **flags)) == expected


def test_a_vertex_may_have_only_held_out_edges_and_missing_negatives_are_drawn(folder):
    lists = lists_of(
        folder.store(edges=table(EDGES), splits={"test": np.array([[3, 99], [4, 99], [5, 99]])}, task="link")
    )
    assert lists["test_edges"] == {(3, 99), (4, 99), (5, 99)} and len(lists["test_negatives"]) == 3


@pytest.mark.parametrize("form", ["numbers", "dates", "zones", "parquet"])
def test_the_latest_edges_are_held_out_and_a_repeat_goes_by_its_first_time(folder, form):
    hours = np.arange(200)
    frame = pd.DataFrame(
        {"when": [*hours, 500], "from": [*EDGES[:200, 0], EDGES[0, 1]], "to": [*EDGES[:200, 1], EDGES[0, 0]]}
    )
    if form != "numbers":
        frame["when"] = pd.Timestamp("2026-01-01", tz="UTC" if form == "zones" else None) + pd.to_timedelta(
            frame["when"], "h"
        )
    frame, path = frame.sample(frac=1, random_state=0), folder.path / ("e.parquet" if form == "parquet" else "e.csv")
    (frame.to_parquet if form == "parquet" else frame.to_csv)(path, index=False)
    lists = lists_of(folder.store(edges=path, task="link", time_column="when"))
    assert (lists["val_edges"], lists["test_edges"]) == (pairs(EDGES[170:180]), pairs(EDGES[180:200]))
    assert lists["train"] == both_ways(pairs(EDGES[:170]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"splits": {"valid": EDGES[:5], "test": EDGES[4:9, ::-1]}}, "the splits overlap"),
        ({"splits": {"test": EDGES[:5], "test_neg": EDGES[2:9]}}, "7 of the test negatives are edges"),
        ({"splits": {"test": EDGES[:5], "valid_neg": OTHERS}}, "val negatives, but no val edges"),
        ({"splits": {"test": EDGES[:5], "test_edges": EDGES[:5]}}, "keep one"),
        ({"splits": {"other": EDGES[:5]}}, "holds no held-out edges"),
        ({"splits": {"test": EDGES}}, "leaves no edges"),
        ({"split_fractions": "0.5,0.1,0.1"}, "add up to 1"),
        ({"labels": "id,label\n1,a\n"}, "--labels does not go with"),
        ({"edges": table([(a, b) for a in range(12) for b in range(a)])}, "joined already"),
        ({"edges": "a,b,t\n1,2,03/04/2026\n2,3,04/04/2026\n", "time_column": "t"}, "ISO 8601"),
        ({"edges": "a,b,t\n1,2,5\n2,3,\n", "time_column": "t"}, "line 3.*missing time"),
        ({"edges": "a,b,t\n1,2,5\n", "time_column": "t", "task": None}, "needs --task link"),
    ],
)
def test_what_cannot_be_split_is_refused(folder, flags, cause):
    with pytest.raises((DataError, UsageError), match=cause):
        folder.store(**{"edges": table(EDGES), "task": "link"} | flags)


def test_features_from_the_edges_never_serve_links(folder):
    file = folder.file({"edge_index": EDGES.T, "edge_attr": np.ones((len(EDGES), 2))})
    for flags in (
        {"graph": file, "features_from_edges": True},
        {"graph": folder.store(graph=file, features_from_edges=True).path},
    ):
        with pytest.raises(UsageError, match="held-out"):
            folder.store(**flags, task="link")


PURCHASES = table(EDGES, "user_id,item_id")


def test_user_7_and_item_7_are_two_vertices(folder):
    graph = folder.graph(edges=PURCHASES, bipartite=True, task="link")
    users, items = sorted(set(EDGES[:, 0])), sorted(set(EDGES[:, 1]))
    first, lists = graph.store.facts.num_sources, lists_of(graph.store)
    assert (
        graph.ids == users + items and first == len(users) and len(np.unique(graph.features, axis=0)) == len(graph.ids)
    )
    assert not graph.adjacency[:first, :first].any() and not graph.adjacency[first:, first:].any()
    train = pairs([(users[user], items[item]) for user, item in np.argwhere(graph.adjacency[:first, first:])])
    assert train | lists["val_edges"] | lists["test_edges"] == pairs(EDGES)
    for name in HELD_OUT:
        sources, targets = graph.store.read_pairs(name)
        assert sources.max() < first <= targets.min()
    assert folder.store(graph=graph.store.path, order="random").facts == graph.store.facts
    halves = [
        str(folder.file(table(EDGES[:9], "user_id,item_id"))),
        str(folder.file(table(EDGES[9:, ::-1], "item_id,user_id"))),
    ]
    assert (
        write_store(GraphRequest(edges=halves, bipartite=True, task="link"), folder.path / "halves").facts
        == graph.store.facts
    )


def test_users_are_the_sources_wherever_their_column_stands(folder):
    plain = folder.store(edges=PURCHASES, bipartite=True).facts
    assert (
        folder.store(edges=table([(5, b, a) for a, b in EDGES], "stars,movieId,userId"), bipartite=True).facts == plain
    )
    with pytest.raises(DataError, match="several columns that may be a side"):
        folder.store(edges=table([(5, *pair) for pair in EDGES], "order_id,user_id,item_id"), bipartite=True)


def test_a_new_graph_keeps_a_runs_time_column(folder):
    edges = folder.file("".join(f"{1000 + 2 * time} {a} {b}\n" for time, (a, b) in enumerate(EDGES)))
    first = folder.store(edges=edges, task="link", time_column="0")
    assert folder.store(edges=edges, schema=first.schema).facts == first.facts


def test_two_kinds_of_vertices_are_asked_about(folder):
    apart = [(f"u{user}", f"i{item}") for user, item in EDGES]
    for flags, evidence in (
        ({"edges": PURCHASES}, "'user_id' and 'item_id'"),
        ({"edges": table(apart, "userId,movieId"), "task": "link"}, "'userId' and 'movieId'"),
        ({"edges": table(apart), "task": "link"}, "no source is also a target"),
    ):
        with pytest.raises(DataError, match=f"{evidence}; say --bipartite"):
            folder.store(**flags)
        assert not folder.store(**flags, bipartite=False).facts.num_sources
    assert folder.store(edges=table(apart, "user_id,item_id")).facts.num_edges == 2 * len(EDGES)  # Nothing is merged.
    assert not any(
        are_two_kinds(*names) for names in (("user_id", "friend_id"), ("user1", "user2"), ("item", "product"))
    )


def test_a_table_of_vertices_is_for_one_side(folder):
    flags = {
        "edges": "user,item\n1,1\n1,2\n2,2\n",
        "bipartite": True,
        "features": "id,price,label\n1,5,a\n2,7,b\n3,9,a\n",
    }
    with pytest.raises(DataError, match="--id-side features=source or --id-side features=target"):
        folder.store(**flags)
    with pytest.raises(DataError, match="vertex source 1 is missing"):
        folder.store(**flags, id_side="target")
    graph = folder.graph(**flags, id_side="target", impute="zero")
    assert graph.features[:, 0].tolist() == [0, 0, 5, 7, 9] and graph.labels.tolist() == [-1, -1, 0, 1, 0]
