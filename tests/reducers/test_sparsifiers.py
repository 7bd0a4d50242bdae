"""Top-k, random-k, the sparse ring and low rank, against dense algebra."""

import math

import torch

from dgcn.reducers import make_reducer
from tests.reducers.support import (
    assert_close,
    assert_replicas_agree,
    case,
    gaussian,
    gradients,
    memory,
    on_ranks,
    reduce_one,
    summed,
    top_k,
)


@on_ranks()
def test_top_k_sums_each_ranks_largest(world):
    inputs = [gradients(rank) for rank in range(world.size)]
    for spec, count in (("topk:k=20", lambda n: 20), ("topk-ratio:ratio=0.05", lambda n: max(1, n // 20))):
        expected = summed({name: top_k(x, count(x.numel())) for name, x in own.items()} for own in inputs)
        assert_close(make_reducer(spec, world).reduce(inputs[world.rank]), expected)

    def joined(tensors):
        return torch.cat([tensors[name].reshape(-1) for name in sorted(tensors)])

    for spec, k in (("topk-flat:k=20", 20), ("topk-flat-ratio:ratio=0.1", 61), ("topk-flat:k=none", 6)):
        for cap in (0, 2**20):
            with case(spec, cap):
                sums = make_reducer(spec, world, bucket_bytes=cap).reduce(inputs[world.rank])
                assert_close(joined(sums), sum(top_k(joined(own), k) for own in inputs))


@on_ranks()
def test_top_k_contracts_and_its_residual_stays_bounded(world):
    for spec, delta in (("topk:k=16", 16 / 64), ("topk-ring:k=4,block=16", 4 / 16)):
        reducer, left = make_reducer(spec, world), torch.zeros(64)
        for step in range(15):
            gradient = torch.nn.functional.normalize(1 + 0.1 * gaussian(64, world.rank, step), dim=0)
            reducer.reduce({"x": gradient})
            x, left = gradient + left, memory(reducer)["x"]
            assert 0 < left.square().sum() <= (1 - delta) * x.square().sum()
            assert left.norm() < 2 * math.sqrt(1 - delta) / delta


@on_ranks()
def test_random_k_visits_each_coordinate_once_a_cycle(world):
    x = gaussian(50).sign()
    for name, factor in (("randk-maxnorm:k=16", 1), ("randk-twoscale:k=16,rescale", 4)):
        with case(name):
            reducer = make_reducer(name, world, average=True)
            outputs = torch.stack([reducer.reduce({"x": x})["x"] for _ in range(8)]).view(2, 4, 50)
            assert outputs.count_nonzero(2).tolist() == [[16, 16, 16, 2]] * 2
            assert_close(outputs.sum(1), (factor * x).expand(2, 50))
            assert not torch.equal(outputs[0], outputs[1])


@on_ranks()
def test_random_k_leaves_its_share_in_expectation(world):
    x = gaussian((4, 10))
    reducer = make_reducer("randk:k=8,accumulate_error=off", world, average=True)
    left = torch.stack([(x - reducer.reduce({"x": x})["x"]).square().sum() for _ in range(5)])
    assert_close(left.mean(), (1 - 8 / 40) * x.square().sum())


@on_ranks(mpi=True)
def test_the_ring_keeps_partial_blocks_and_empty_segments(world):
    outputs = {}
    for k in (1, 3, 8, None):
        counts = {str(count): count for count in (1, 2, 3, 15, 16, 17, 100)}
        inputs = [gradients(rank, 0, counts) for rank in range(world.size)]
        for own in inputs:
            own["3"] = -torch.zeros(3)
        sums = make_reducer(f"topk-ring:block=16,k={k}", world).reduce(inputs[world.rank])
        kept = (
            {name: torch.cat([top_k(block, k) for block in x.split(16)]) for name, x in own.items()} for own in inputs
        )
        with case(k):
            assert_close(sums, summed(kept))
        outputs |= {f"{k} {name}": total for name, total in sums.items()}
    assert_replicas_agree(world, outputs)


@on_ranks()
def test_the_ring_fills_in_as_predicted_and_never_costs_more_than_dense(world):
    count, size = 2**14, world.size
    for k in (8, 100, 256):
        reducer = make_reducer(f"topk-ring:k={k}", world)
        covered = reducer.reduce({"x": gaussian(count, world.rank)})["x"].count_nonzero()
        assert abs(covered / (count * (1 - (1 - k / 512) ** size)) - 1) < 0.02
        dense = 2 * (size - 1) * (4 * count / size + 8)
        assert reducer.bytes_sent <= dense + 4 * size
        assert k < 256 or reducer.bytes_sent >= dense - 4 * size


@on_ranks()
def test_low_rank_is_exact_when_the_sum_has_that_rank_and_depends_only_on_the_sum(world):
    noise = torch.stack([gaussian((12, 9), rank) for rank in range(world.size)])
    noise = (noise - noise.mean(0))[world.rank]
    low = gaussian((12, 2), 10) @ gaussian((2, 9), 11)
    assert_close(reduce_one("powersgd:rank=2", world, low / world.size + noise), low, 1e-4)
    assert_close(reduce_one("powersgd:rank=5", world, low / world.size + noise), low, 1e-4)

    full = gaussian((12, 9), 12)
    shared_out, on_one = make_reducer("powersgd:rank=2", world), make_reducer("powersgd:rank=2", world)
    for _ in range(3):
        total = shared_out.reduce({"x": full / world.size + noise})["x"]
        assert_close(total, on_one.reduce({"x": full * (world.rank == 0)})["x"], 1e-3)
        assert torch.linalg.matrix_rank(total, rtol=1e-5) == 2


@on_ranks()
def test_warm_start_approaches_the_truncated_svd(world):
    left, right = (torch.linalg.qr(gaussian((rows, 6), rows)).Q for rows in (12, 9))
    values = torch.tensor([5, 4, 1, 0.5, 0.2, 0.1])
    reducer = make_reducer("powersgd:rank=2", world, average=True)
    reducer.reduce({"x": torch.zeros(12, 9)})  # which must not leave the query at zero
    for _ in range(8):
        total = reducer.reduce({"x": left * values @ right.T})["x"]
        reducer.load_state_dict({key: value for key, value in reducer.state_dict().items() if "residual" not in key})
    assert_close(total, left[:, :2] * values[:2] @ right[:, :2].T, 1e-4)
