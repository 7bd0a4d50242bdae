"""What the training loop needs from a schedule."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from dgcn.kernels import Kernel


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    """Such as val_accuracy and val_loss."""
    merit: float
    """The score that chooses the best weights, signed so that more is better."""


class Learner(Protocol):
    """A model on a distributed graph. Every method is collective, and scores are the same on all ranks."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def kernel(self) -> Kernel: ...

    def loss(self, epoch: int) -> Tensor:
        """This rank's share of the training loss. The shares add up, and so do their gradients."""

    def validate(self) -> Validation | None:
        """None if the graph has no validation vertices."""

    def final_scores(self) -> dict[str, float]:
        """train_*, val_* and test_* scores, for the splits that have vertices."""

    def warnings(self, scores: dict[str, float]) -> list[str]:
        """What the user should know about the final scores."""
