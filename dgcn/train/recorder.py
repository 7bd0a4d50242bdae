"""What becomes of each epoch: a line of metrics, progress on the screen, and now and then a checkpoint."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

from dgcn.comm import together
from dgcn.grid import Grid
from dgcn.runs.checkpoints import all_finite
from dgcn.runs.console import Console
from dgcn.runs.folder import Files, RunFolder
from dgcn.runs.record import RunRecord
from dgcn.runs.tensorboard_log import TensorBoardLog
from dgcn.train.config import TrainConfig
from dgcn.train.loop import diverged
from dgcn.train.phases import PhaseTotals
from dgcn.train.state import TrainingState

CHECKPOINT_SECONDS = 180.0


class Tally:
    """An observer that keeps the times and writes nothing, for the repeats of `--runs`."""

    def __init__(self, phases: PhaseTotals) -> None:
        self.seconds: list[float] = []
        self.bytes: dict[str, int] = {}
        self.saved_epoch = 0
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
        self,
        phases: PhaseTotals,
        grid: Grid,
        config: TrainConfig,
        record: RunRecord,
        folder: RunFolder | None,
        console: Console,
    ) -> None:
        super().__init__(phases)
        self._grid, self._config, self._record, self._folder, self._console = grid, config, record, folder, console
        self._last_saved = time.monotonic()
        self._board: TensorBoardLog | None = None

    def begin(self, files: Files, epoch: int) -> None:
        """Collective: start the folder's files, for a run that has done `epoch` epochs."""
        self.saved_epoch = epoch
        with together(self._grid.world):
            if self._folder is not None:
                for line in self._folder.begin(files, epoch):
                    if isinstance(line.get("seconds"), int | float) and isinstance(line.get("bytes"), dict):
                        self.note(line)
                if self._config.output.tensorboard:
                    self._board = TensorBoardLog(self._folder.new_event_file, self._console.warn)

    def wants_checkpoint(self, epoch: int) -> bool:
        every = self._config.output.checkpoint_every
        if self._folder is not None and self._folder.behind:
            return True  # a checkpoint is where all ranks learn that the disk is full, or the folder gone
        if every is None:
            return time.monotonic() - self._last_saved >= CHECKPOINT_SECONDS
        return every > 0 and epoch % every == 0

    def epoch_done(self, line: dict[str, Any], state: TrainingState, *, checkpoint: bool) -> None:
        super().epoch_done(line, state, checkpoint=checkpoint)
        self._console.show_epoch(line)
        if self._folder is not None:
            self._folder.append_metrics(line)
            if self._board is not None and not self._folder.behind:  # a folder that is behind may be another job's
                self._board.add(line)
        if checkpoint:
            self._save(state)

    def close(self) -> None:
        self._console.end_epochs()
        if self._board is not None:
            self._board.close()

    def _save(self, state: TrainingState) -> None:
        with self._grid.timer.phase("a checkpoint"):
            sections = state.sections()
            with together(self._grid.world):
                for section, tensors in sections.items():
                    if not all_finite(tensors):
                        what = "the weights are" if section == "model" else "the optimiser's state is"
                        raise diverged(f"{what} not finite after epoch {state.epoch}", self.saved_epoch)
            folder = self._folder.path if self._folder else None
            with state.gather(self._grid.world, sections, self._record.identity, folder) as checkpoint:
                if self._folder is not None:
                    self._folder.sync_metrics()  # first, so that a checkpoint never outlives the lines before it
                    self._folder.save(checkpoint)
        self.saved_epoch, self._last_saved = state.epoch, time.monotonic()
