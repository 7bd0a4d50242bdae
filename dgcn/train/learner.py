"""What the training loop needs from a schedule."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor, nn

from dgcn.kernels import Kernel
from dgcn.train.link_scoring import LinkScoring
from dgcn.train.scoring import Scoring, Validation


class Learner(Protocol):
    """A model on a distributed graph. Every method is collective, and scores are the same on all ranks."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def on_sharded_rows(self) -> bool:
        """Whether the model computes on sharded tensors, as one of the user's does."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def scoring(self) -> Scoring | LinkScoring: ...

    @property
    def batches(self) -> int:
        """The steps of an epoch."""

    def begin_epoch(self, epoch: int) -> None:
        """The host's part of a step: write the epoch's keys to the device."""

    def loss(self) -> Tensor:
        """This rank's share of the loss of the epoch's next batch. The shares add up, and so do their gradients."""

    def validate(self) -> Validation | None:
        """None if the graph has no validation vertices."""

    def final_scores(self) -> dict[str, float]:
        """train_*, val_* and test_* scores, for the splits that have vertices."""
