"""The group of one rank, which needs no transport."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dgcn.comm.base import Communicator, Reduction, Traffic, Work


class LocalCommunicator(Communicator):
    transport = "none"

    def __init__(self, device: torch.device | None = None, traffic: Traffic | None = None) -> None:
        super().__init__(0, 1, device or torch.device("cpu"), traffic)

    def split(self, groups: Sequence[Sequence[int]]) -> Communicator:
        return self

    def close(self) -> None:
        return None

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Work:
        raise AssertionError("one rank sends nothing")

    def _all_to_all(self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int]) -> Work:
        raise AssertionError("one rank sends nothing")

    def _broadcast(self, tensor: Tensor, root: int) -> Work:
        raise AssertionError("one rank sends nothing")
