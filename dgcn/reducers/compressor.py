"""The interface of a compressor, and the one that compresses nothing."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dgcn.errors import UsageError
from dgcn.reducers.wire import Rounds, Sum


class Result(NamedTuple):
    """What `Compressor.exchange` returns.

    Args:
        total: the estimate of the sum of x over the ranks, with the same bits on every rank.
        residual: for error feedback, x less what this rank's payload decodes to.
        indices: in place of `residual`, the flat positions of x that were sent whole.

    Shapes:
        total, residual: as many elements as x
        indices: (k,)
    """

    total: Tensor
    residual: Tensor | None = None
    indices: Tensor | None = None


@dataclass
class CompressionContext:
    """What `Compressor.exchange` is told about one tensor in one step. The reducer builds it.

    Args:
        name: the parameter's, or "*" for the concatenation that a flat compressor takes.
        rank: this rank's number in the reducer's group.
        size: the number of ranks in the group.
        step: how many compressed steps came before this one.
        seed: the reducer's.
        device: the tensor's.
        state: kept between steps and checkpointed, unless the step is discarded. Replace entries; do not change them.
        cache: kept between steps but not checkpointed, for what can be rebuilt from the seed.
        transport: the group's, such as "gloo".
        output: if given, a tensor like x that may be overwritten and returned as the total, which saves allocating one.
    """

    name: str
    rank: int
    size: int
    step: int
    seed: int
    device: torch.device
    state: dict[str, Tensor]
    cache: dict[str, Any]
    transport: str
    output: Tensor | None = None

    def shared_generator(self, key: int | str | None = None) -> torch.Generator:
        """The same stream on every rank. It differs between tensors and with `key`, which by default is the step.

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
    """Estimates Σᵣ xᵣ, the sum of one tensor over the ranks, in fewer bytes than an all-reduce.

    A subclass is a dataclass whose fields are its options. It defines `exchange`, and may set these class attributes.

    Attributes:
        flat: work on the concatenation of all tensors, not on each alone.
        error_feedback: add each step's residual to the next step's input, x = gradient + residual.
        exact: it is lossless. Tensors arrive in their own precision and may be the caller's, so do not change them.
        averages: whether `average=True` divides the total.
        needs_whole_gradients: it cannot work where each rank holds one block of the gradient and zeros elsewhere.
        spreads_non_finite: one non-finite element always reaches the total. Otherwise such an input arrives as NaN
            throughout.
    """

    flat: bool = False
    error_feedback: bool = False
    exact: bool = False
    averages: bool = True
    needs_whole_gradients: bool = False
    spreads_non_finite: bool = False

    def accepts(self, shape: torch.Size) -> bool:
        """Whether to compress a tensor of this `shape`; the others are summed exactly."""
        return True

    def check(self, size: int) -> None:
        """Raise `UsageError` if the options cannot work on `size` ranks."""
        return None

    @abstractmethod
    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        """Yield `Sum`, `Max`, `Min`, `Gather` or `GatherUneven` requests, or tuples of them, alike on every rank.

        Args:
            x: this rank's gradient and residual, as a contiguous float32 copy.
            context: the rank, the step, generators and state.

        Returns:
            The `Result`, once the last answer has come.
        """


@dataclass
class AllReduce(Compressor):
    exact = True

    def accepts(self, shape: torch.Size) -> bool:
        return False  # which is how tensors come to be summed exactly

    def exchange(self, x: Tensor, context: CompressionContext) -> Rounds[Result]:
        return Result((yield Sum(x)))


def bounded(default: int | None, least: int, most: float = math.inf, **options: Any) -> Any:
    """A whole-numbered option of a `Sparing` compressor, which checks it."""
    return field(default=default, metadata={"bounds": (least, most)}, **options)


@dataclass
class Sparing(Compressor):
    """Leaves tensors of fewer than `min_numel` elements to the exact sum."""

    min_numel: int = bounded(0, least=0, kw_only=True)

    def accepts(self, shape: torch.Size) -> bool:
        return shape.numel() >= self.min_numel

    def check(self, size: int) -> None:
        for option in fields(self):
            if "bounds" in option.metadata and (value := getattr(self, option.name)) is not None:
                least, most = option.metadata["bounds"]
                allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                require(least <= value <= most, f"{option.name} must be {allowed}, not {value}")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
