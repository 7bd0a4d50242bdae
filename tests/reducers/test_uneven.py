"""Users' compressors whose payloads differ by rank."""

from dataclasses import dataclass

import pytest
import torch

from dgcn.errors import UsageError
from dgcn.reducers import Compressor, Gather, GatherUneven, Result, Sum, make_reducer
from tests.reducers.support import assert_close, assert_replicas_agree, gaussian, gradients, memory, on_ranks, summed
from tests.support.docs import PAGES, blocks


@on_ranks(3, 1, mpi=True)
def test_the_manuals_threshold_sends_what_passes_it(world):
    names = {"__name__": __name__}
    exec("\n".join(block for block in blocks(PAGES["reducers.md"], "python") if "(Compressor)" in block), names)
    for least in (1.0, 2.5, 100.0):  # the last leaves every payload empty
        reducer = make_reducer(names["Threshold"](least), world)
        sums = reducer.reduce(gradients(world.rank))
        sent = [{name: x * (x.abs() >= least) for name, x in gradients(rank).items()} for rank in range(world.size)]
        assert_close(sums, summed(sent))
        assert_replicas_agree(world, sums)
        assert_close(memory(reducer), {name: x - sent[world.rank][name] for name, x in gradients(world.rank).items()})


def payloads(rank, step):
    lengths = torch.randint(4, (3,), generator=torch.Generator().manual_seed(10 * step + rank)).tolist()
    return gaussian((3, lengths[0]), rank).t().double(), gaussian((lengths[1],), rank) > 0, torch.arange(lengths[2])


@dataclass
class Mixed(Compressor):
    def exchange(self, x, context):
        total, *lists = yield Sum(x), *map(GatherUneven, payloads(context.rank, context.step))
        for rank, arrived in enumerate(zip(*lists, strict=True)):
            torch.testing.assert_close(arrived, payloads(rank, context.step), rtol=0, atol=0)
        assert rank == context.size - 1
        return Result(total)


@on_ranks(4)
def test_any_shapes_and_dtypes_share_a_round(world):
    reducer = make_reducer(Mixed(), world)
    for _ in range(8):
        assert_close(reducer.reduce(gradients(world.rank)), summed(map(gradients, range(world.size))))


@dataclass
class Unlike(Compressor):
    fault: str

    def exchange(self, x, context):
        rank = context.rank
        if self.fault != "rounds" or rank:
            yield {
                "length": Gather(torch.ones(rank + 1)),
                "swapped": (Gather(torch.ones(1 + rank % 2)), Gather(torch.ones(2 - rank % 2))),
                "dtype": Sum(x.int() if rank else x),
                "width": GatherUneven(torch.ones(2, rank + 1)),
                "rounds": Sum(x),
            }[self.fault]
        return Result(x)


@on_ranks(3)
def test_requests_that_differ_are_an_error_on_every_rank(world):
    for fault in ("length", "swapped", "dtype", "width", "rounds"):
        with pytest.raises(UsageError, match=r"requests differ between ranks.*GatherUneven"):
            make_reducer(Unlike(fault), world).reduce({"x": torch.ones(5)})
