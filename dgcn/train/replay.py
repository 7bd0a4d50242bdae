"""The training step as a CUDA graph: when it can be one, the trial that it must pass, and its replays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dgcn.grid import Grid
from dgcn.train.config import TrainConfig
from dgcn.train.cuda_graph import CudaGraph, StepGraph
from dgcn.train.learner import Learner
from dgcn.train.link_scoring import LinkScoring
from dgcn.train.updates import Updater

_NOISE = 10
"""A replay may be this many times as far from an eager step as a second eager step is. cuSPARSE's do not repeat."""


class Replay:
    """Takes the place of the eager step from a run's second epoch on, where it can.

    A recording holds addresses. So from then on, whatever the step reads or writes may only be changed in place: the
    weights, the optimiser's state and rate, the tables of keys, the plans and the constant products.
    """

    def __init__(
        self, learner: Learner, grid: Grid, config: TrainConfig, warn: Callable[[str], None], graph: StepGraph | None
    ) -> None:
        """By default the `graph` is CUDA's, if the grid is on a GPU."""
        self._learner, self._grid, self._config, self._warn = learner, grid, config, warn
        self._graph = CudaGraph(grid.device) if graph is None and grid.device.type == "cuda" else graph
        self._loss: Tensor | None = None
        self.epochs = 0
        """How many have been replayed."""
        self.obstacle: str | None = None
        """Why the step stays eager."""

    @property
    def ready(self) -> bool:
        return self._loss is not None

    def prepare(self, updater: Updater, epoch: int, rate: float) -> None:
        """Try to record the step for this epoch and the later ones. What has been learned stays as it is.

        An eager step must have run, since it makes the optimiser's state and the tables of keys.
        """
        self.obstacle = self.obstacle or self._ruled_out(updater)
        if self.obstacle:
            return
        state = [*self._learner.model.state_dict().values(), *updater.optimizer_tensors()]
        saved = _copies(state)
        try:
            self.obstacle = self._trial(updater, epoch, rate, state, saved)
        except Exception as error:  # Whatever is wrong with the step itself, the next eager one will raise again.
            cause = str(error).partition("\n")[0]
            self.obstacle = f"recording the step failed ({type(error).__name__}: {cause})"
        _restore(state, saved)
        if self.obstacle:
            self.release()
            self._warn(f"{self.obstacle}, so training goes on without a CUDA graph")

    def step(self, updater: Updater, epoch: int, rate: float) -> Tensor:
        """As `train_step`. The next call overwrites the loss."""
        assert self._graph is not None and self._loss is not None
        self._begin(updater, epoch, rate)
        self._graph.replay()
        updater.count_lone_step()
        self.epochs += 1
        return self._loss

    def release(self) -> None:
        """Give the recording's memory back. The loss and the gradients lie in it."""
        if self._graph is not None:
            self._loss = None
            self._learner.model.zero_grad()
            self._graph.release()

    def _ruled_out(self, updater: Updater) -> str | None:
        """On a grid of several ranks, all come to the same answer without a message."""
        if self._graph is None:
            return "the device is not a GPU"
        if not self._config.product.cuda_graph:
            return "--no-cuda-graph"
        if self._grid.world_size > 1:
            # Over gloo and MPI the host takes part in the step. NCCL's watchdog does not see recorded collectives.
            return "a replayed exchange between ranks would have no deadline"
        if self._config.product.schedule == "classic":
            return "the classic schedule lays out its blocks anew in each step"
        if self._config.model.is_users:
            return "a model of your own may take another path in each step"
        if self._config.model.edge_dropout:
            return "--edge-dropout changes the blocks in each step"
        if isinstance(self._learner.scoring, LinkScoring):
            return "--task link draws other negatives in each step"
        if self._config.loop.timing:
            return "--timing takes the time between a step's kernels"
        if not updater.is_lone:
            return "the reduction of gradients keeps state on the host"
        if self._learner.kernel.name not in ("triton", "torch"):
            return f"the {self._learner.kernel.name} kernel cannot be recorded"
        return None if self._graph.has_room() else "the device has too little memory to spare"

    def _trial(
        self, updater: Updater, epoch: int, rate: float, state: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> str | None:
        """Records the step, and says so if a replay then differs from the eager step. `state` is left changed."""
        graph = self._graph
        assert graph is not None

        def on_device() -> Tensor:
            return updater.lone_step(self._learner.loss())

        def outcome(run: Callable[[], Tensor]) -> list[Tensor]:
            _restore(state, saved)
            self._begin(updater, epoch, rate)
            return _copies([run(), *state])

        def replay() -> Tensor:
            graph.replay()
            return loss

        eager = outcome(lambda: graph.warm_up(on_device))
        noise = _distance(outcome(lambda: graph.warm_up(on_device)), eager)
        # With other keys and another rate than the replay's, so that a recording which has frozen either fails.
        self._begin(updater, 0, 0.0)
        self._loss = loss = graph.capture(on_device)
        return None if _distance(outcome(replay), eager) <= _NOISE * noise else "a replay differs from the eager step"

    def _begin(self, updater: Updater, epoch: int, rate: float) -> None:
        self._learner.begin_epoch(epoch)
        updater.set_rate(rate)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _restore(tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)


def _distance(these: Sequence[Tensor], those: Sequence[Tensor]) -> float:
    """Euclidean. A run that diverges is no fault of the recording, so NaN equals NaN."""
    gaps = (
        (this.double() - that.double()).masked_fill_(this.isclose(that, 0, 0, equal_nan=True), 0).norm()
        for this, that in zip(these, those, strict=True)
    )
    return float(torch.stack([*gaps]).norm())
