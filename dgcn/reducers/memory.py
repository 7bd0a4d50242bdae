"""What a rank carries from step to step: nothing, error feedback, or corrected momentum."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dgcn.reducers.compressor import Compressor, Result, Sparing, require

State = dict[str, Tensor]
"""One parameter's entries. A step edits a shallow copy, so that a discarded step leaves no trace."""

RESIDUAL = "residual"
MOMENTUM = "momentum"


def split_like(joined: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = joined.reshape(-1).split_with_sizes([tensor.numel() for tensor in tensors.values()])
    return {name: part.view(tensor.shape) for part, (name, tensor) in zip(parts, tensors.items(), strict=True)}


@dataclass
class Memory:
    """No memory."""

    decay_share: float
    """This rank's part of the weight decay: 1/W, or 1 if the total is divided by W afterwards."""
    decays: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    """θ and λ by name, as taken over from an optimiser."""

    @property
    def does_optimisers_work(self) -> bool:
        """Whether each step must be exactly one update."""
        return any(decay for _, decay in self.decays.values())

    def compensate(self, name: str, gradient: Tensor, state: State) -> Tensor:
        """What to send, which may be `gradient` itself. The old residual leaves `state`."""
        return self._decayed(name, gradient)

    def _decayed(self, name: str, gradient: Tensor) -> Tensor:
        weights, decay = self.decays.get(name, (gradient, 0.0))
        return gradient.add(weights.detach(), alpha=decay * self.decay_share) if decay else gradient

    def keep(self, x: Tensor, result: Result, gradients: Mapping[str, Tensor], states: Mapping[str, State]) -> None:
        """Store what the compressor left of x, the concatenation of `gradients` after compensation."""


def with_residual(tensor: Tensor, state: State) -> Tensor:
    return tensor + state.pop(RESIDUAL) if RESIDUAL in state else tensor


class ErrorFeedback(Memory):
    def compensate(self, name: str, gradient: Tensor, state: State) -> Tensor:
        return with_residual(self._decayed(name, gradient), state)

    def keep(self, x: Tensor, result: Result, gradients: Mapping[str, Tensor], states: Mapping[str, State]) -> None:
        residual = result.residual
        if residual is None:
            if result.indices is None:
                raise TypeError("with error feedback, a compressor's Result needs a residual or indices")
            residual = x.view(-1).index_fill_(0, result.indices, 0)
        for name, part in split_like(residual, gradients).items():
            states[name][RESIDUAL] = part


@dataclass
class MomentumCorrected(Sparing):
    """The options that the Sketched-SGD family shares."""

    momentum: float = 0.0
    compress_biases: bool = False
    accumulate_error: bool = True
    flush: bool = False
    aggregate: bool = True
    take_adam_decay: bool = True
    """Off leaves Adam its weight decay, which is how runs of format 1 were trained."""

    flat = True

    def accepts(self, shape: torch.Size) -> bool:
        return (self.compress_biases or len(shape) > 1) and super().accepts(shape)

    def check(self, size: int) -> None:
        super().check(size)
        require(0 <= self.momentum < 1, f"momentum must be in [0, 1), not {self.momentum}")
        require(self.aggregate or not self.flush, "flush sends everything, so it cannot go with aggregate=false")


@dataclass
class CorrectedMomentum(ErrorFeedback):
    """u ← μu + g + (λ/W)θ and v ← v + u; v is compressed, and both are zeroed where it was sent."""

    momentum: float = 0.0
    accumulate: bool = True
    momenta: dict[str, float] = field(default_factory=dict)
    """μ by name, as taken over from an optimiser."""

    @property
    def does_optimisers_work(self) -> bool:
        return super().does_optimisers_work or any(self.momenta.values())

    def compensate(self, name: str, gradient: Tensor, state: State) -> Tensor:
        u = self._decayed(name, gradient)
        if momentum := self.momenta.get(name, self.momentum):
            u = u.add(state[MOMENTUM], alpha=momentum) if MOMENTUM in state else u
            state[MOMENTUM] = u.clone(memory_format=torch.contiguous_format)
        if not self.accumulate:
            state.pop(RESIDUAL, None)
        return with_residual(u, state)

    def keep(self, x: Tensor, result: Result, gradients: Mapping[str, Tensor], states: Mapping[str, State]) -> None:
        if not self.accumulate:
            return
        super().keep(x, result, gradients, states)
        if result.indices is not None and any(MOMENTUM in states[name] for name in gradients):
            sent = torch.zeros(x.numel(), dtype=torch.bool, device=x.device).index_fill_(0, result.indices, True)
            for name, mask in split_like(sent, gradients).items():
                if MOMENTUM in states[name]:
                    states[name][MOMENTUM].masked_fill_(mask, 0)


def memory_for(compressor: Compressor, decay_share: float) -> Memory:
    if isinstance(compressor, MomentumCorrected):
        return CorrectedMomentum(decay_share, momentum=compressor.momentum, accumulate=compressor.accumulate_error)
    return ErrorFeedback(decay_share) if compressor.error_feedback else Memory(decay_share)
