"""What each kind of label means: its loss, and the sums from which its metrics follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from dgcn.errors import UsageError
from dgcn.kernels import Kernel, row_major
from dgcn.kernels.base import first_order


class Task(Protocol):
    """Targets mark a row or an entry as missing with `missing`. Tallies are added over ranks."""

    @property
    def missing(self) -> float: ...

    def targets(self, y: Tensor) -> Tensor: ...

    def outputs(self, outputs: Tensor) -> Tensor:
        """The outputs as a matrix of the right width."""

    def census(self, targets: Tensor) -> Tensor:
        """float64 [3, classes]: how many targets are known, their sum, and the sum of their squares."""

    def loss_share(self, outputs: Tensor, targets: Tensor, weights: Tensor | None, total: float) -> Tensor:
        """In float32, from outputs of any type."""

    def correct(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def confusion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[2, classes]: how often each class is predicted, and how often rightly."""

    def ranked(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Columns of scores, and beside them 1, 0 or NaN."""


@dataclass(frozen=True)
class Multiclass:
    classes: int
    kernel: Kernel
    positive: int
    missing: float = -1

    def targets(self, y: Tensor) -> Tensor:
        labels = (y.nan_to_num(-1) if y.is_floating_point() else y).long().flatten()
        if len(labels) != len(y) or (labels >= self.classes).any():
            raise UsageError(f"graph.y must hold one of {self.classes} class numbers for each vertex")
        return labels

    def outputs(self, outputs: Tensor) -> Tensor:
        if outputs.shape[1] == 1 and self.classes == 2:
            return functional.pad(outputs, (1, 0))  # one logit, as for a sigmoid
        if outputs.shape[1] < self.classes:
            raise UsageError(f"the graph has {self.classes} classes, but the model has {outputs.shape[1]} outputs")
        return outputs

    def census(self, targets: Tensor) -> Tensor:
        members = self._count(targets[targets >= 0])
        return torch.stack([members.sum().expand_as(members), members, members]).double()

    def loss_share(self, outputs: Tensor, targets: Tensor, weights: Tensor | None, total: float) -> Tensor:
        if weights is None:
            # Kernels read bfloat16 in place. A float16 gradient would underflow before a loss scale is applied.
            logits = outputs if outputs.dtype is torch.bfloat16 else outputs.float()
            return _CrossEntropy.apply(logits, targets, 1 / total, self.kernel)
        weights = functional.pad(weights, (0, outputs.shape[1] - self.classes))
        labels = targets.clamp(min=-1)
        return functional.cross_entropy(outputs.float(), labels, weights, ignore_index=-1, reduction="sum") / total

    def correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(1) == targets).sum()

    def confusion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted = outputs.argmax(1)
        return torch.stack([self._count(predicted[targets >= 0]), self._count(predicted[predicted == targets])])

    def ranked(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        members = targets[:, None] == torch.arange(self.classes, device=targets.device)
        table = members.float().masked_fill(targets[:, None] < 0, torch.nan)
        if self.classes == 2:
            return outputs[:, self.positive, None] - outputs[:, 1 - self.positive, None], table[:, self.positive, None]
        return outputs.log_softmax(1)[:, : self.classes], table

    def _count(self, labels: Tensor) -> Tensor:
        return torch.bincount(labels, minlength=self.classes)[: self.classes]


@dataclass(frozen=True)
class Columns:
    """One target for each output: a label that a vertex has or lacks, or with `regression` a number."""

    classes: int
    regression: bool
    missing: float = torch.nan

    def targets(self, y: Tensor) -> Tensor:
        table = (y[:, None] if y.dim() == 1 else y).float()
        if table.shape[1:] != (self.classes,):
            raise UsageError(f"graph.y must have {self.classes} columns, not shape {list(y.shape)}")
        return table

    def outputs(self, outputs: Tensor) -> Tensor:
        if outputs.shape[1] != self.classes:
            raise UsageError(f"the graph has {self.classes} targets, but the model has {outputs.shape[1]} outputs")
        return outputs

    def census(self, targets: Tensor) -> Tensor:
        values = targets.double()
        return torch.stack([(~values.isnan()).sum(0), values.nansum(0), values.square().nansum(0)])

    def loss_share(self, outputs: Tensor, targets: Tensor, weights: Tensor | None, total: float) -> Tensor:
        unknown = targets.isnan()
        outputs, targets = outputs.float(), targets.masked_fill(unknown, 0)
        if self.regression:
            return (outputs - targets).masked_fill(unknown, 0).square().sum() / total
        losses = functional.binary_cross_entropy_with_logits(outputs, targets, pos_weight=weights, reduction="none")
        return losses.masked_fill(unknown, 0).sum() / total

    def correct(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((outputs > 0) == targets).sum()

    def confusion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted = (outputs > 0) & ~targets.isnan()
        return torch.stack([predicted.sum(0), (predicted & (targets == 1)).sum(0)])

    def ranked(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, targets


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, scale: float, kernel: Kernel) -> Tensor:
        loss, gradient = kernel.cross_entropy(row_major(logits), labels, scale)
        ctx.save_for_backward(gradient)
        return loss * scale

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        # Looking at the value is free on a CPU only.
        unscaled = upstream.is_cpu and upstream.item() == 1
        return gradient if unscaled else gradient * upstream, None, None, None
