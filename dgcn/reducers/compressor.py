"""The interface of a compressor."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.reducers.wire import Exchange


class Result(NamedTuple):
    total: Tensor
    """The estimate of the sum, with the same bits on every rank."""
    residual: Tensor | None = None
    """For error feedback: x less what this rank's payload decodes to."""
    indices: Tensor | None = None
    """In place of `residual`: the flat positions of x that were sent whole."""


@dataclass
class Context:
    """One tensor's surroundings in one step."""

    name: str
    rank: int
    size: int
    step: int
    """How many compressed steps came before this one."""
    seed: int
    device: torch.device
    state: dict[str, Tensor]
    """Kept between steps and checkpointed, unless the step is discarded. Replace entries; do not change them."""
    cache: dict[str, Any]
    """Kept between steps but not checkpointed, for what can be rebuilt from the seed."""
    transport: str
    output: Tensor | None = None
    """If given, a tensor like x that may be overwritten and returned as the total, which saves allocating one."""

    def shared_generator(self, key: int | str | None = None) -> torch.Generator:
        """The same stream on every rank. It differs between tensors and between keys; the default key is the step.

        It is on the CPU, since different GPUs draw different numbers from one seed.
        """
        return self._generator(("shared", self.step if key is None else key), torch.device("cpu"))

    def local_generator(self) -> torch.Generator:
        """A stream of this rank, tensor and step alone, on the tensor's device."""
        return self._generator(("local", self.step, self.rank), self.device)

    def _generator(self, key: tuple[int | str, ...], device: torch.device) -> torch.Generator:
        digest = hashlib.blake2b(repr((self.seed, self.name, key)).encode(), digest_size=8).digest()
        return torch.Generator(device).manual_seed(int.from_bytes(digest, "little"))


class Compressor(ABC):
    """Estimates the sum of one tensor over ranks. Subclasses are dataclasses, and their fields are their options."""

    flat: bool = False
    """Work on the concatenation of all tensors, not on each alone."""
    error_feedback: bool = False
    """Add each step's residual to the next step's input."""
    exact: bool = False
    """Lossless: tensors arrive in their own precision and may be the caller's, so they must not be changed."""
    averages: bool = True
    """Whether `average=True` divides the total."""
    needs_whole_gradients: bool = False
    """It cannot work where each rank holds one block of the gradient and zeros elsewhere."""
    spreads_non_finite: bool = False
    """One non-finite element always reaches the total. Otherwise such an input arrives as NaN throughout."""

    def accepts(self, shape: torch.Size) -> bool:
        """Whether to compress a tensor of this shape; the others are summed exactly."""
        return True

    def check(self, size: int) -> None:
        """Raise `UsageError` if the options cannot work on `size` ranks."""
        return None

    @abstractmethod
    def exchange(self, x: Tensor, context: Context) -> Exchange[Result]:
        """Yield the same requests on every rank, and return the result. x is a contiguous float32 copy."""


@dataclass
class Sparing(Compressor):
    """Leaves tensors of fewer than `min_numel` elements to the exact sum."""

    min_numel: int = field(default=0, kw_only=True)

    def accepts(self, shape: torch.Size) -> bool:
        return shape.numel() >= self.min_numel

    def check(self, size: int) -> None:
        require(self.min_numel >= 0, f"min_numel must not be negative, but is {self.min_numel}")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
