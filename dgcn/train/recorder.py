"""What becomes of each epoch: a line of metrics, progress on the screen, and now and then a checkpoint."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

from dgcn.comm import together
from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.train.checkpoints import write_checkpoint
from dgcn.train.console import Console
from dgcn.train.loop import diverged
from dgcn.train.phases import PhaseTotals
from dgcn.train.run_flags import OutputOptions
from dgcn.train.run_folder import CHECKPOINTS, TENSORBOARD, RunFolder
from dgcn.train.state import TrainingState

_CHECKPOINT_SECONDS = 180


class Tally:
    """An observer that keeps the times and writes nothing, for the repeats of `--runs`."""

    def __init__(self, phases: PhaseTotals) -> None:
        self.seconds: list[float] = []
        self.bytes: dict[str, int] = {}
        self._phases = phases

    @property
    def median_seconds(self) -> float | None:
        return median(self.seconds) if self.seconds else None

    def note(self, line: dict[str, Any]) -> None:
        self.seconds.append(line["seconds"])
        self.bytes = line["bytes"]

    def wants_checkpoint(self, epoch: int) -> bool:
        return False

    def epoch_done(self, line: dict[str, Any], state: TrainingState, *, checkpoint: bool) -> None:
        self.note(line)
        self._phases.add_epoch()


class Recorder(Tally):
    """`folder` is None on all ranks but the first."""

    def __init__(
        self, phases: PhaseTotals, grid: Grid, options: OutputOptions, folder: RunFolder | None, console: Console
    ) -> None:
        super().__init__(phases)
        self._grid, self._folder, self._console = grid, folder, console
        self._every = options.checkpoint_every
        self._last_saved = time.monotonic()
        self._board: Any = None

    def open_tensorboard(self, first_epoch: int) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard") from None
        if self._folder is not None:
            self._board = SummaryWriter(str(self._folder.path / TENSORBOARD), purge_step=first_epoch)

    def wants_checkpoint(self, epoch: int) -> bool:
        if self._every is None:
            return time.monotonic() - self._last_saved >= _CHECKPOINT_SECONDS
        return self._every > 0 and epoch % self._every == 0

    def epoch_done(self, line: dict[str, Any], state: TrainingState, *, checkpoint: bool) -> None:
        super().epoch_done(line, state, checkpoint=checkpoint)
        self._console.show_epoch(line)
        if self._folder is not None:
            self._folder.append_metrics(line, sync=checkpoint)
        if self._board is not None:
            scalars = {name: value for name, value in line.items() if name not in ("epoch", "bytes")}
            for name, value in (scalars | {f"bytes/{kind}": size for kind, size in line["bytes"].items()}).items():
                self._board.add_scalar(name, value, line["epoch"])
        if checkpoint:
            self._save(state)

    def close(self) -> None:
        self._console.end_epochs()
        if self._board is not None:
            self._board.close()

    def _save(self, state: TrainingState) -> None:
        if not state.is_finite():
            raise diverged(f"the weights are not finite after epoch {state.epoch}")
        with self._grid.timer.phase("a checkpoint"):
            checkpoint = state.gather(self._grid.world)
            with together(self._grid.world):
                if self._folder is not None:
                    write_checkpoint(self._folder.path / CHECKPOINTS, checkpoint)
        self._last_saved = time.monotonic()
