"""One body for every transport. Each rank can compute what all the others hold, so it checks its own results."""

import time
from unittest import mock

import psutil
import pytest
import torch

from dgcn.comm import LocalCommunicator, gather_json, together
from dgcn.comm.staging import StagedCommunicator
from dgcn.errors import CommunicationError, DataError
from dgcn.grid import Grid
from tests.support.ranks import TRANSPORTS

INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def staged(world, body, *args):
    return body(StagedCommunicator(world, world.device), *args)


@pytest.fixture(params=[*TRANSPORTS, "staged"])
def run(request, ranks):
    if request.param == "staged":
        return lambda size, body, *args, **options: ranks.run(size, staged, body, *args, **options)
    return ranks.over(request.param).run


def small_numbers(seed, *shape, dtype=torch.float32, device="cpu"):
    return torch.randint(0, 20, shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def reductions(world):
    for dtype in INTEGERS + FLOATS:
        for shape in [(), (0,), (1,), (2, 1), (7, 3), (30_001,)]:
            terms = torch.stack([small_numbers(rank, *shape) for rank in range(world.size)])
            for reduction, expected in (("sum", terms.sum(0)), ("max", terms.amax(0)), ("min", terms.amin(0))):
                mine = terms[world.rank].to(world.device, dtype, copy=True)
                world.all_reduce(mine, reduction, kind="control").wait()
                assert torch.equal(mine.cpu(), expected.to(dtype)), (dtype, shape, reduction)
    flags = torch.tensor([world.rank == 0, False], device=world.device)
    world.all_reduce(flags, "max", kind="control").wait()
    assert flags.tolist() == [True, False]


@pytest.mark.parametrize("size", [2, 3])
def test_reductions_of_every_type(run, size):
    run(size, reductions)


def rounded_sum(world):
    values = torch.randn(1001, generator=torch.Generator().manual_seed(world.rank)).requires_grad_()
    world.all_reduce(values, kind="gradients").wait()
    return values.detach()


def test_every_rank_gets_the_same_bits(run):
    first, *others = run(4, rounded_sum)
    expected = sum(torch.randn(1001, generator=torch.Generator().manual_seed(rank)) for rank in range(4))
    torch.testing.assert_close(first, expected)
    assert all(torch.equal(first, other) for other in others)


def uneven_exchanges(world):
    me, peers = world.rank, range(world.size)
    types = [torch.float32, torch.int16, torch.bfloat16, torch.bool, torch.int64]
    for seed in range(20):
        rows = (small_numbers(seed, world.size, world.size, dtype=torch.int64) - seed).clamp(min=0).tolist()
        row_shape, dtype = [(), (1,), (3, 2), (0,), (5000,)][seed % 5], types[seed // 4]

        def message(sender, receiver, seed=seed, rows=rows, row_shape=row_shape, dtype=dtype):
            return small_numbers(100 * seed + 10 * sender + receiver, rows[sender][receiver], *row_shape, dtype=dtype)

        source, expected = torch.cat([message(me, p) for p in peers]), torch.cat([message(p, me) for p in peers])
        source, expected = source.to(world.device), expected.to(world.device)
        output, before = torch.zeros_like(expected), world.traffic.sent["activations"]
        world.all_to_all(output, source, [rows[p][me] for p in peers], rows[me], kind="activations").wait()
        assert torch.equal(output, expected), seed
        assert world.traffic.sent["activations"] - before == source.nbytes - message(me, me).nbytes


@pytest.mark.parametrize("size", [1, 2, 4])
def test_uneven_and_empty_exchanges(run, size):
    run(size, uneven_exchanges)


def gathers_and_broadcasts(world):
    own = small_numbers(world.rank, 2, 3, dtype=torch.int16, device=world.device)
    everyone = own.new_empty(world.size, 2, 3)
    world.all_gather(everyone, own, kind="control").wait()
    assert torch.equal(everyone.float().cpu(), torch.stack([small_numbers(rank, 2, 3) for rank in range(world.size)]))
    for root in range(world.size):
        values = small_numbers(world.rank, 500, 100, device=world.device)
        flag = torch.tensor(world.rank == root, device=world.device)  # fewer bytes than ranks
        for work in [world.broadcast(values, root, kind="adjacency"), world.broadcast(flag, root, kind="control")]:
            work.wait()
        assert torch.equal(values.cpu(), small_numbers(root, 500, 100)) and flag
    return world.traffic.sent["adjacency"], gather_json(world, {"é": "x" * world.rank})


def test_gathers_and_broadcasts(run):
    assert run(3, gathers_and_broadcasts) == [(2 * 200_000, [{"é": ""}, {"é": "x"}, {"é": "xx"}])] * 3


def group_members(world):
    grid = Grid(world, "2x2")
    groups = grid.row_group, grid.column_group, grid.transpose_group, world.split([[0, 1, 3], [2]])
    assert all(group.traffic is world.traffic for group in groups)
    return [gather_json(group, world.rank) for group in groups]


def test_groups(run):
    assert run(4, group_members) == [
        [[0, 1], [0, 2], [0], [0, 1, 3]],
        [[0, 1], [1, 3], [1, 2], [0, 1, 3]],
        [[2, 3], [0, 2], [1, 2], [2]],
        [[2, 3], [1, 3], [3], [0, 1, 3]],
    ]


def many_in_flight(world):
    grid = Grid(world, "2x2")
    groups = [world, grid.row_group, grid.column_group] * 4
    values = [torch.full((10 ** (index % 6),), float(index), device=world.device) for index in range(len(groups))]
    work = [group.all_reduce(value, kind="gradients") for group, value in zip(groups, values, strict=True)]
    for pending in work[:: 1 if world.rank % 2 else -1] * 2:
        pending.wait()
    assert all((values[index] == index * group.size).all() for index, group in enumerate(groups))


def test_work_may_be_awaited_in_any_order(run):
    run(4, many_in_flight)


def arrives_unattended(world):
    rows, total = torch.full((2, 2_000_000), world.rank + 1.0), torch.ones(100_000)
    output = torch.zeros_like(rows)
    work = [world.all_to_all(output, rows, [1, 1], [1, 1], kind="control"), world.all_reduce(total, kind="control")]
    while not ((output > 0).all() and (total == 2).all()):
        time.sleep(0.01)
    for pending in work:
        pending.wait()
    return output[:, -1].tolist()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_messages_travel_while_no_rank_waits(ranks, transport):
    assert ranks.over(transport).run(2, arrives_unattended, deadline=60) == [[1, 2]] * 2


def written_late(world):
    """As on a GPU, the tensors are written only when the host waits for the device."""
    rows = [1] * world.size
    source, output, copy = torch.zeros(3, world.size)
    starts = [
        (source, lambda: world.all_to_all(output, source, rows, rows, kind="control")),
        (copy, lambda: world.broadcast(copy, 1, kind="control")),
    ]
    for tensor, start in starts:
        queued = [tensor]

        def finish_kernels(device, queued=queued):
            while queued:
                queued.pop().fill_(world.rank + 1)

        with mock.patch("dgcn.comm.mpi_transport._finish_kernels", finish_kernels):
            start().wait()
    return output[1 - world.rank].item(), copy.tolist()


def test_mpi_reads_nothing_before_the_device_has_written_it(ranks):
    assert ranks.over("mpi").run(2, written_late) == [(2, [2, 2]), (1, [2, 2])]


def past_two_gigabytes(world):
    length = 2**31 + 5
    marks = torch.tensor([0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, length - 1])
    data, nothing = torch.empty(length, dtype=torch.uint8), torch.empty(0, dtype=torch.uint8)
    data[marks] = torch.arange(1, 7, dtype=torch.uint8) * (world.rank == 0)
    if world.rank == 0:
        world.all_to_all(nothing, data, [0, 0], [0, length], kind="adjacency").wait()
    else:
        world.all_to_all(data, nothing, [length, 0], [0, 0], kind="adjacency").wait()
    exchanged = data[marks].tolist()
    data[marks] *= 2 * (world.rank == 0)
    world.broadcast(data, 0, kind="adjacency").wait()
    return exchanged, data[marks].tolist()


@pytest.mark.cluster
def test_mpi_messages_past_two_gigabytes(ranks):
    if psutil.virtual_memory().available < 5 * 2**30:
        pytest.skip("needs 5 GiB of free memory")
    assert ranks.over("mpi").run(2, past_two_gigabytes) == [([1, 2, 3, 4, 5, 6], [2, 4, 6, 8, 10, 12])] * 2


def one_rank_fails(world):
    with pytest.raises(DataError, match="on rank 1 only"), together(world):
        if world.rank == 1:
            raise DataError("on rank 1 only")


def test_an_error_on_one_rank_is_raised_on_all(run):
    run(3, one_rank_fails)


def after_closing(world):
    world.barrier()
    world.close()
    with pytest.raises(CommunicationError, match="closed"):
        world.barrier()


def test_a_closed_communicator_says_so(run):
    run(2, after_closing)


def absent_peers(world):
    grid = Grid(world, "2x2")
    group = {0: grid.row_group, 1: grid.column_group, 2: world, 3: grid.row_group}[world.rank]
    with pytest.raises(CommunicationError) as caught, grid.timer.phase("the vigil"):
        group.barrier()
    return str(caught.value)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_group_has_the_deadline(ranks, transport):
    pool = ranks.over(transport)
    messages = pool.run(4, absent_peers, collective_timeout=1.5, deadline=30)
    # gloo closes a connection that has timed out, which its other end may notice first.
    assert "timed out after 1.5 s during the vigil" in messages
    assert all("during the vigil" in message for message in messages)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda world: world.all_reduce(torch.ones(3, 3).t(), kind="control"), "contiguous"),
        (lambda world: world.all_reduce(torch.ones(3, dtype=torch.int16), kind="control"), "int16"),
        (lambda world: world.all_reduce(torch.ones(3, dtype=torch.bool), kind="control"), "sum of torch.bool"),
        (lambda world: world.all_to_all(torch.ones(2), torch.ones(3), [2], [2], kind="control"), "does not cut"),
        (lambda world: world.all_to_all(torch.ones(2, 2), torch.ones(2), [2], [2], kind="control"), "rows differ"),
    ],
)
def test_arguments_that_a_transport_would_mangle_are_refused(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call(LocalCommunicator())
