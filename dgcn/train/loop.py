"""The training loop, for any schedule, model and reducer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from dgcn._util.units import BYTE_KINDS
from dgcn.comm.timing import PhaseTimer, Stopwatch
from dgcn.config.run import LoopOptions
from dgcn.errors import DivergenceError
from dgcn.grid import Grid
from dgcn.launch import StopSignals
from dgcn.nn.objective import with_total
from dgcn.train.callbacks import Callbacks
from dgcn.train.config import TrainConfig
from dgcn.train.learner import Learner
from dgcn.train.replay import Replay
from dgcn.train.state import Best, TrainingState, copy_weights
from dgcn.train.updates import Updater

_DIVERGED = 10
"""Times the loss of untrained weights."""


class Observer(Protocol):
    saved_epoch: int
    """That of the last checkpoint, or 0."""

    def wants_checkpoint(self, epoch: int) -> bool:
        """One rank's wish is enough."""

    def epoch_done(self, line: dict[str, Any], state: TrainingState, *, checkpoint: bool) -> None:
        """Collective when `checkpoint` is set."""


@dataclass(frozen=True)
class _Report:
    """One training step, as all ranks together saw it."""

    loss: float
    seconds: float
    sent: dict[str, int]
    signal: int
    checkpoint: bool


def rehearse(learner: Learner, grid: Grid) -> float:
    """Run a step that changes nothing, so that plans and constant products count as set-up. Returns its loss."""
    weights = copy_weights(learner.model)
    learner.begin_epoch(0)
    with grid.timer.phase("set-up"):
        loss = with_total(learner.loss(), grid.world)
        loss.backward()
    learner.model.zero_grad()
    learner.model.load_state_dict(weights)
    return loss.item()


def has_diverged(learner: Learner, grid: Grid, untrained_loss: float) -> bool:
    return not rehearse(learner, grid) <= _DIVERGED * untrained_loss


def run_epochs(
    learner: Learner,
    state: TrainingState,
    grid: Grid,
    config: TrainConfig,
    observer: Observer,
    signals: StopSignals,
    replay: Replay,
    callbacks: Callbacks,
) -> int:
    """Train until the last epoch, until patience or a callback ends it, or until a signal, which is then returned."""
    options, first = config.loop, state.epoch + 1
    last = finished(state.epoch, state.best_epoch, options)
    while not last:
        state.epoch = epoch = state.epoch + 1
        rate = config.updates.lr * rate_factor(options, epoch)
        if epoch == first + 1:
            replay.prepare(state.updater, epoch, rate)
        take_step = (
            partial(replay.step, state.updater, epoch, rate)
            if replay.ready
            else partial(train_step, learner, state.updater, grid.timer, epoch, rate)
        )
        step = _reported_step(take_step, epoch, grid, options, observer, signals)
        if not math.isfinite(step.loss):
            raise diverged(f"the loss is {step.loss} at epoch {epoch}", observer.saved_epoch)

        line: dict[str, Any] = {"epoch": epoch, "loss": step.loss, "seconds": step.seconds, "bytes": step.sent}
        is_stopped = False
        if options.eval_every and (epoch % options.eval_every == 0 or epoch == options.epochs):
            line |= validate(learner, state, grid)
            is_stopped = callbacks.stop_at(line)

        # The last checkpoint lets a finished run be extended, and a requeued job see that nothing is left to do.
        last = is_stopped or finished(epoch, state.best_epoch, options)
        closing = last and config.output.checkpoint_every != 0
        observer.epoch_done(line, state, checkpoint=step.checkpoint or closing or bool(step.signal))
        callbacks.raise_any_error()
        if step.signal and not last:
            return step.signal
    return 0


def rate_factor(options: LoopOptions, epoch: int) -> float:
    """What multiplies --lr in an epoch, counted from 1. A resumed run needs no state for it."""
    if epoch <= options.lr_warmup:
        return epoch / options.lr_warmup
    done = (epoch - 1 - options.lr_warmup) / (options.epochs - options.lr_warmup)
    return {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "step": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    }[options.lr_schedule]


def validate(learner: Learner, state: TrainingState, grid: Grid) -> dict[str, float]:
    """Returns the scores, and keeps the weights if they are the best so far."""
    with grid.timer.direction("validation"):
        validation = learner.validate()
    if validation is None:
        return {}
    if math.isfinite(validation.merit) and (state.best is None or validation.merit > state.best.merit):
        state.best = Best(state.epoch, validation.merit, copy_weights(state.model))
    return validation.scores


def diverged(symptom: str, saved_epoch: int) -> DivergenceError:
    kept = f"the checkpoint of epoch {saved_epoch} is kept" if saved_epoch else "there is no checkpoint yet"
    return DivergenceError(f"{symptom}, so training stops; {kept}. Resume with a lower --lr")


def finished(epoch: int, best_epoch: int | None, options: LoopOptions) -> bool:
    if epoch >= options.epochs:
        return True
    if not options.patience or best_epoch is None:
        return False
    last_evaluated = epoch - epoch % options.eval_every
    return last_evaluated - best_epoch >= options.patience


def train_step(learner: Learner, updater: Updater, timer: PhaseTimer, epoch: int, rate: float) -> Tensor:
    """One epoch. Returns the loss of all ranks, as the mean over its batches, without waiting for it."""
    # The host's part: all that differs between epochs is written into tensors on the device.
    learner.begin_epoch(epoch)
    updater.set_rate(rate)
    losses = []
    for _ in range(learner.batches):
        with timer.direction("forward"):
            share = learner.loss()
        losses.append(updater.step(share))
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()


def _reported_step(
    step: Callable[[], Tensor], epoch: int, grid: Grid, options: LoopOptions, observer: Observer, signals: StopSignals
) -> _Report:
    world, timer = grid.world, grid.timer
    sent_before = world.traffic.sent.copy()
    timer.enabled = options.timing
    start = Stopwatch(grid.device)
    with timer.phase("other"):
        loss = step()
    seconds = start.seconds_until(Stopwatch(grid.device))
    timer.enabled = False

    sent = [world.traffic.sent[kind] - sent_before[kind] for kind in BYTE_KINDS]
    own = [seconds, signals.received, observer.wants_checkpoint(epoch), *sent]
    reports = torch.empty(world.size, len(own), dtype=torch.float64, device=grid.device)
    with timer.phase("the end of an epoch"):
        world.all_gather(reports, torch.tensor(own, dtype=torch.float64, device=grid.device), kind="control").wait()
    slowest, signal, checkpoint = reports[:, :3].amax(0).tolist()
    totals = dict(zip(BYTE_KINDS, map(int, reports[:, 3:].sum(0).tolist()), strict=True))
    return _Report(loss.item(), slowest, totals, int(signal), bool(checkpoint))
