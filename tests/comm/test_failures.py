from unittest import mock

import pytest
import torch

from dgcn.comm.torch_transport import TorchCommunicator
from dgcn.launch.failure import describe


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("fault", "kind", "phrase"),
    [
        (exhaust_memory, "cause", "rank 1: out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "cause", "rank 1: out of memory"),
        (RuntimeError("Connection closed by peer"), "symptom", "communication failed"),
    ],
)
def test_a_failed_collective_blames_this_rank_only_for_its_own_memory(fault, kind, phrase):
    group = mock.Mock(**{"rank.return_value": 1, "size.return_value": 2})
    group.allreduce.return_value.wait.side_effect = fault
    with mock.patch("torch.distributed.get_backend_config", return_value="cpu:gloo"):
        world = TorchCommunicator.from_group(group)
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        world.all_reduce(torch.ones(1), kind="control").wait()
    failure = describe(raised.value, "rank 1")
    assert failure.kind == kind
    assert phrase in failure.text
