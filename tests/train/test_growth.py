"""What could grow with the whole graph, or with the number of ranks, on one rank. A benchmark measures the memory."""

from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from dgcn.comm import transfer
from dgcn.cost import sampling, scanning
from dgcn.layout import GridShape
from dgcn.nn.ranking import ranking_tallies
from dgcn.partition import GraphRequest, chunks
from dgcn.partition.build import write_store
from dgcn.runs import assembly
from dgcn.runs.record import SEEN
from dgcn.runs.workload import workload_of
from tests.support.graphs import Case
from tests.support.runs import attempt_here, checkpoint_files, save_store


def largest_arrival(world, action):
    """The most bytes that one exchange brings this rank, and the result."""
    sizes, all_to_all = [0], world.all_to_all

    def measured(output, *arguments, kind):
        sizes.append(output.nbytes * (kind == "control"))
        return all_to_all(output, *arguments, kind=kind)

    with mock.patch.object(world, "all_to_all", measured):
        result = action()
    return max(sizes), result


def _in_rounds(world, argv, round_bytes):
    with (
        mock.patch.object(transfer, "ROUND_BYTES", round_bytes),
        mock.patch.object(assembly, "ROUND_BYTES", round_bytes),
    ):
        return largest_arrival(world, lambda: attempt_here(world, list(map(str, argv)), {}).error)


def test_checkpoints_and_seen_vertices_pass_through_rank_0_in_rounds(ranks, tmp_path):
    graph = save_store(Case(vertices=2000, edges=4000, features=60).build().as_pyg(), tmp_path / "graph")
    flags = ["--graph", graph, "--hidden", 64, "--reducer", "topk:k=100", "--pack-kib", 0, "--double-buffer"]
    largest = {}
    for round_bytes in (3000, 1 << 30):
        run, tuned = tmp_path / f"run{round_bytes}", tmp_path / f"tuned{round_bytes}"
        for size, grid, more in [
            (4, "2x2", ["--epochs", 2, "--out", run]),
            (4, "2x2", ["--epochs", 3, "--out", run, "--resume"]),
            (3, "3x1", ["--epochs", 4, "--out", run, "--resume"]),
            (2, "2x1", ["--epochs", 1, "--out", tuned, "--init-from", run]),
        ]:
            sizes, errors = zip(*ranks.run(size, _in_rounds, [*flags, "--grid", grid, *more], round_bytes), strict=True)
            assert not any(errors)
            largest[round_bytes] = max(largest.get(round_bytes, 0), sizes[0] * (size > 2))
    assert largest[3000] < largest[1 << 30] / 10
    small, large = ([checkpoint_files(tmp_path / f"run{n}")[-1], tmp_path / f"tuned{n}" / SEEN] for n in largest)
    assert [file.read_bytes() for file in small] == [file.read_bytes() for file in large]


def _bytes_read(world, argv):
    with mock.patch.object(chunks, "read_into", wraps=chunks.read_into) as read:
        assert attempt_here(world, list(map(str, argv)), {}).error is None
    return sum(call.args[1].nbytes for call in read.call_args_list)


@pytest.mark.parametrize("degree", [1, 30], ids=["mostly loops", "mostly edges"])
def test_all_ranks_together_read_the_store_less_than_twice(ranks, tmp_path, monkeypatch, degree):
    """Few vertices train, so choosing the grid searches outwards from them, along edges that go one way."""
    size, random = 120_000 if degree == 1 else 20_000, np.random.default_rng(0)
    edges = np.concatenate([random.integers(0, size, (2, degree * size)), np.tile(np.arange(size), (2, 1))], 1)
    np.save(tmp_path / "edges.npy", edges)
    drawn = {"random_features": 1, "random_labels": 2, "split_fractions": "0.001,0.1,0.1"}
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1024)
    store = write_store(GraphRequest(edges=str(tmp_path / "edges.npy"), directed=True, **drawn), tmp_path / "store")
    argv = ["--graph", store.path, "--layers", 3, "--hidden", 4, "--epochs", 1, "--out", tmp_path / "run"]
    assert sum(ranks.run(4, _bytes_read, argv)) < 2 * sum(file.stat().st_size for file in store.path.iterdir())


def _counts(world, case):
    source, workload = case.source(), workload_of({"layers": 3}, case.features, case.classes)
    with mock.patch.object(sampling, "_FILTER_BITS", 6), mock.patch.object(scanning, "_ENTRIES_AT_ONCE", 500):
        statistics = sampling.SampledGraph(source, workload, case.edges // 3, world)
    alone = sampling.SampledGraph(source, workload, case.edges // 3)
    assert len(statistics._own_hops) == case.vertices // world.size and "sampled" in alone.basis
    shape = GridShape(2, 2)
    return [
        [list(vars(each.counts(shape, reach)).values()) for reach in (0, 1, 2, None)] for each in (statistics, alone)
    ]


@pytest.mark.parametrize("directed", [True, False])
def test_ranks_that_know_only_their_slices_count_as_one_process_does(ranks, directed):
    shared, alone = ranks.run(4, _counts, Case(vertices=4000, edges=9000, directed=directed, train_share=0.02))[0]
    np.testing.assert_allclose(shared, alone, rtol=1e-9)


def scores_and_targets(kind, columns):
    random = np.random.default_rng(0)
    scores = random.random((4000, columns), np.float32)
    if kind == "mostly equal":
        scores[random.random(scores.shape) < 0.9] = 0.5
    return scores, (random.random(scores.shape) < scores).astype(np.float32)


def _ranking(world, kind, columns):
    own = (torch.from_numpy(values[world.rank :: world.size]) for values in scores_and_targets(kind, columns))
    return largest_arrival(world, lambda: ranking_tallies(*own, world).tolist())


@pytest.mark.parametrize(("kind", "columns"), [("distinct", 1), ("mostly equal", 1), ("distinct", 2)])
def test_no_rank_receives_much_more_than_its_share_of_the_scores(ranks, kind, columns):
    sizes, tallies = zip(*ranks.run(4, _ranking, kind, columns), strict=True)
    scores, targets = scores_and_targets(kind, columns)
    expected = [columns * score(targets, scores) for score in (roc_auc_score, average_precision_score)]
    np.testing.assert_allclose(np.sum(tallies, axis=0), [*expected, columns])
    assert max(sizes) <= 8 * (1100 if kind == "distinct" else 200)
