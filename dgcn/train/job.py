"""One training job, from a connected world to a finished RUN folder."""

from __future__ import annotations

import hashlib
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from signal import Signals
from statistics import median
from typing import Any

from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError, UsageError
from dgcn.files import json_file
from dgcn.grid import Grid
from dgcn.launch import StopSignals
from dgcn.metric_names import chosen_metric
from dgcn.partition import ensure_store
from dgcn.partition.store import Store
from dgcn.train import schedules
from dgcn.train.checkpoints import all_finite
from dgcn.train.config import TrainConfig
from dgcn.train.console import Console
from dgcn.train.grid_choice import choose_grid
from dgcn.train.loop import diverged, rehearse, run_epochs
from dgcn.train.phases import PhaseTotals
from dgcn.train.record import CONFIG, FORMAT_VERSION, MODEL, RECORD, SUMMARY
from dgcn.train.recorder import Recorder, Tally
from dgcn.train.run_folder import RunFolder
from dgcn.train.start_up import open_everywhere, require_same_flags
from dgcn.train.starting_point import Earlier, find_earlier, inherited_schema, make_record
from dgcn.train.state import TrainingState, copy_weights
from dgcn.train.summary import describe_job
from dgcn.train.tensorboard_log import require_tensorboard
from dgcn.train.updates import Updater, checked_reducer
from dgcn.train.weights import load_weights, weights_file


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    """As in summary.json; empty if a signal ended the run."""
    signal: int = 0


def train(world: Communicator, config: TrainConfig) -> Outcome:
    """Collective."""
    with ExitStack() as stack:
        job = _Job(world, config, stack)
        if summary := gather_json(world, job.earlier.summary)[0]:
            job.console.say("finished", f"already, after {summary['epochs']} epochs; nothing is left to do")
            return Outcome(summary)
        job.lay_out()
        with StopSignals() as signals:
            return job.run(signals)


class _Job:
    def __init__(self, world: Communicator, config: TrainConfig, stack: ExitStack) -> None:
        """Everything that can refuse the job before the graph is loaded."""
        self.started, self.sent_before = time.perf_counter(), world.traffic.sent.copy()
        self.world, self.config = world, config
        self.console = Console(speaks=world.rank == 0, quiet=config.output.quiet)
        require_same_flags(world, config.flags())
        self.fixed_grid = schedules.fixed_grid(world, config)

        self.folder: RunFolder | None = None
        schema = None
        with together(world):
            checked_reducer(config.updates, world)
            if world.rank == 0:
                if config.output.tensorboard:
                    require_tensorboard()
                name = config.data.name
                self.folder = stack.enter_context(closing(RunFolder(config.output, name, self.console.warn)))
                schema = inherited_schema(self.folder.path, config)
        self.store = self._open_store(gather_json(world, schema)[0])
        self.record = make_record(self.store, config, world.size)
        self.earlier = Earlier()
        with together(world):
            if self.folder is not None and config.output.resume:
                self.earlier = find_earlier(self.folder.path, self.record, config, self.console.warn)

    def lay_out(self) -> None:
        world = self.world
        if self.fixed_grid is None:
            shape, reason = choose_grid(world, self.store, self.config)
            self.grid = Grid(world, shape)
        else:
            self.grid, reason = self.fixed_grid, "as asked"
        if world.size > 1:
            self.console.say("grid", f"{self.grid.shape} over {world.transport}: {reason}")
        self.learner = schedules.make_learner(self.grid, self.store, self.config)
        self.console.say("kernel", self.learner.kernel.description)

    def run(self, signals: StopSignals) -> Outcome:
        config, grid, learner = self.config, self.grid, self.learner
        state = self._first_state()
        phases = PhaseTotals(grid)
        with closing(Recorder(phases, grid, config, self.record, self.folder, self.console)) as recorder:
            record = {"format_version": FORMAT_VERSION, **asdict(self.record)}
            recorder.begin({RECORD: json_file(record), CONFIG: json_file(config.reproducible_flags())}, state.epoch)
            setup_seconds, setup_sent = time.perf_counter() - self.started, self.world.traffic.sent - self.sent_before

            repeats = [Tally(phases) for _ in range(config.loop.runs - 1)]
            for number, tally in enumerate(repeats, 1):
                self.console.say("run", f"{number} of {config.loop.runs}")
                initial = copy_weights(learner.model)
                if signal := run_epochs(learner, state, grid, config, tally, signals):
                    self.console.warn(f"{Signals(signal).name} stopped run {number}; only the last run is ever saved")
                    return Outcome({}, signal)
                state.updater.close()
                learner.model.load_state_dict(initial)
                state = self._new_state()

            self.console.start_epochs(state.epoch, config.loop.epochs)
            signal = run_epochs(learner, state, grid, config, recorder, signals)
        state.updater.drain()
        if signal:
            hint = f"; to continue, repeat the command with --resume --out {self.folder.path}" if self.folder else ""
            self.console.warn(f"{Signals(signal).name} stopped the run, which is saved at epoch {state.epoch}{hint}")
            return Outcome({}, signal)

        scores, facts = self._final_scores(state, recorder.saved_epoch), self.store.facts
        runs = [seconds for tally in (*repeats, recorder) if (seconds := tally.median_seconds) is not None]
        summary = {
            "format_version": FORMAT_VERSION,
            "test_accuracy": None,
            "val_accuracy": None,
            **scores,
            "metric": chosen_metric(config.model.metric, facts.task, facts.num_classes),
            "epochs": state.epoch,
            "best_epoch": state.best_epoch,
            "stopped_early": state.epoch < config.loop.epochs,
            "epoch_seconds": median(runs) if runs else None,
            "runs": runs,
            "epoch_bytes": recorder.bytes,
            "setup_seconds": setup_seconds,
            **({"timing": phases.across_ranks()} if config.loop.timing else {}),
            "reducer": state.updater.statistics(),
            "graph": self.record.facts,
            **describe_job(grid, learner.kernel, config, setup_sent),
        }
        self._finish(summary, scores)
        return Outcome(summary)

    def _open_store(self, schema: dict[str, Any] | None) -> Store:
        config, console = self.config, self.console
        for note in config.notes:
            console.say("note", note)
        shape = None if self.fixed_grid is None else self.fixed_grid.shape
        store = open_everywhere(
            self.world,
            lambda: ensure_store(config.data, grid=shape, schema=schema, show_progress=console.talks),
            console,
        )
        if store.facts.task == "unlabelled":
            raise DataError(f"{store.path} has no labels to train on; give them with --labels")
        if self.folder is not None:
            console.say("output", str(self.folder.path))
        return store

    def _first_state(self) -> TrainingState:
        checkpoint, self.earlier = self.earlier.checkpoint, Earlier()  # the file's tensors need not outlive this call
        resuming = gather_json(self.world, checkpoint is not None)[0]
        if (origin := self.config.output.init_from) is not None and not resuming:
            load_weights(self.world, self.learner.model, Path(origin).expanduser(), self.console.warn)
        if self.config.loop.epochs:
            rehearse(self.learner, self.grid)
        if self.config.loop.patience and self.learner.validate() is None:
            raise UsageError("--patience needs validation vertices, and this graph has none")
        state = self._new_state()
        if resuming:
            state.restore(self.world, checkpoint)
            self.console.say("resuming", f"after epoch {state.epoch}")
        return state

    def _new_state(self) -> TrainingState:
        model, config = self.learner.model, self.config
        return TrainingState(model, Updater(model, self.world, config.updates, config.loop.seed, self.grid.timer))

    def _final_scores(self, state: TrainingState, saved_epoch: int) -> dict[str, float]:
        if state.best is not None:
            state.model.load_state_dict(state.best.weights)
        if not all_finite(state.model.state_dict()):
            raise diverged(f"the weights are not finite after epoch {state.epoch}", saved_epoch)
        if not self.config.loop.eval_every:
            return {}
        with self.grid.timer.direction("final evaluation"):
            return self.learner.final_scores()

    def _finish(self, summary: dict[str, Any], scores: dict[str, float]) -> None:
        with together(self.world):
            if self.folder is not None:
                self.folder.sync_metrics()
                weights = weights_file(self.learner.model)
                summary["model_sha256"] = hashlib.sha256(weights).hexdigest()
                self.folder.write(MODEL, weights)
                self.folder.write(SUMMARY, json_file(summary))
        self.console.show_summary(summary, scores)
        for warning in self.learner.warnings(scores):
            self.console.warn(warning)
