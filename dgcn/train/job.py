"""One training job, from a connected world to a finished RUN folder."""

from __future__ import annotations

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from signal import Signals
from statistics import median
from typing import Any

from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError
from dgcn.grid import Grid
from dgcn.launch import StopSignals, outside_timeout, require_same
from dgcn.partition import ensure_store
from dgcn.partition.store import Store
from dgcn.train.checkpoints import Checkpoint, encode
from dgcn.train.config import TrainConfig
from dgcn.train.console import Console
from dgcn.train.files import write_atomically, write_json
from dgcn.train.grid_choice import choose_grid
from dgcn.train.loop import diverged, rehearse, run_epochs
from dgcn.train.phases import PhaseTotals
from dgcn.train.recorder import Recorder, Tally
from dgcn.train.run_folder import FORMAT_VERSION, MODEL, SUMMARY, RunFolder
from dgcn.train.schedules import make_learner
from dgcn.train.starting_point import find_checkpoint, initial_weights, make_record
from dgcn.train.state import TrainingState, copy_weights
from dgcn.train.summary import describe_job
from dgcn.train.updates import Updater

_MAY_DIFFER_BY_RANK = {"root", "graph", "edges", "features", "labels", "splits", "threads", "device", "quiet"}


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    """As in summary.json; empty if a signal ended the run."""
    signal: int = 0


def train(world: Communicator, config: TrainConfig) -> Outcome:
    """Collective."""
    with ExitStack() as stack:
        job = _Job(world, config, stack)
        with StopSignals() as signals:
            return job.run(signals)


class _Job:
    def __init__(self, world: Communicator, config: TrainConfig, stack: ExitStack) -> None:
        self.started, self.sent_before = time.perf_counter(), world.traffic.sent.copy()
        self.world, self.config = world, config
        self.console = Console(speaks=world.rank == 0, quiet=config.output.quiet)
        shared = {f"--{name.replace('_', '-')}": v for name, v in config.flags().items() if name not in _MAY_DIFFER_BY_RANK}
        require_same(world, "arguments", shared)
        fixed_grid = None if config.product.grid == "auto" else Grid(world, config.product.grid)

        self.folder: RunFolder | None = None
        with together(world):
            if world.rank == 0:
                name = str(config.data.graph or config.data.edges)
                self.folder = stack.enter_context(closing(RunFolder(config.output, name)))
        store = self._open_store(fixed_grid)
        self.record = make_record(store, config)
        self.checkpoint: Checkpoint | None = None
        with together(world):
            if self.folder is not None:
                self.checkpoint = find_checkpoint(self.folder, self.record, config, self.console)

        if fixed_grid is None:
            shape, reason = choose_grid(world, store, config)
            self.grid = Grid(world, shape)
        else:
            self.grid, reason = fixed_grid, "as asked"
        if world.size > 1:
            self.console.say("grid", f"{self.grid.shape} over {world.transport}: {reason}")
        self.learner = make_learner(self.grid, store, config)
        self.console.say("kernel", self.learner.kernel.description)

    def run(self, signals: StopSignals) -> Outcome:
        config, grid, learner = self.config, self.grid, self.learner
        resuming = gather_json(self.world, self.checkpoint is not None)[0]
        if config.output.init_from is not None and not resuming:
            learner.model.load_state_dict(initial_weights(self.world, learner.model, config))
        initial = copy_weights(learner.model)
        if config.loop.epochs:
            rehearse(learner, grid)
        state = self._new_state()
        if state.restore(self.world, self.checkpoint):
            self.console.say("resuming", f"after epoch {state.epoch}")
        self.checkpoint = None
        phases = PhaseTotals(grid)
        with closing(Recorder(phases, grid, config.output, self.folder, self.console)) as recorder:
            self._begin_folder(recorder, state.epoch)
            setup_seconds, setup_sent = time.perf_counter() - self.started, self.world.traffic.sent - self.sent_before

            repeats = [Tally(phases) for _ in range(config.loop.runs - 1)]
            for number, tally in enumerate(repeats, 1):
                self.console.say("run", f"{number} of {config.loop.runs}")
                if signal := run_epochs(learner, state, grid, config, tally, signals):
                    return Outcome({}, signal)
                state.updater.close()
                learner.model.load_state_dict(initial)
                state = self._new_state()

            self.console.start_epochs(state.epoch, config.loop.epochs)
            signal = run_epochs(learner, state, grid, config, recorder, signals)
        state.updater.drain()
        if signal:
            hint = f"; continue with --resume --out {self.folder.path}" if self.folder else ""
            self.console.warn(f"{Signals(signal).name} stopped the run, which is saved at epoch {state.epoch}{hint}")
            return Outcome({}, signal)

        scores = self._final_scores(state)
        runs = [seconds for tally in (*repeats, recorder) if (seconds := tally.median_seconds) is not None]
        summary = {
            "format_version": FORMAT_VERSION,
            **{"test_accuracy": None, "val_accuracy": None, **scores},
            "epochs": state.epoch,
            "best_epoch": state.best and state.best.epoch,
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

    def _open_store(self, grid: Grid | None) -> Store:
        config, console = self.config, self.console
        for note in config.notes:
            console.say("note", note)
        shape = None if grid is None else grid.shape
        store = outside_timeout(self.world, lambda: ensure_store(config.data, grid=shape, show_progress=console.talks))
        facts = store.facts
        require_same(self.world, "data", {**vars(facts), "order": store.order, "slices": store.slice_bounds(self.world.size)})
        if facts.task == "unlabelled":
            raise DataError(f"{store.path} has no labels to train on; give them with --labels")
        sizes = f"{facts.num_vertices:,} vertices, {facts.num_edges:,} edges, {facts.num_features:,} features"
        console.say("graph", f"{sizes}, {facts.num_classes:,} {'classes' if facts.task == 'multiclass' else 'targets'}")
        console.say("store", str(store.path))
        for note in store.notes:
            console.say("note", note)
        if self.folder is not None:
            console.say("output", str(self.folder.path))
        return store

    def _new_state(self) -> TrainingState:
        model = self.learner.model
        return TrainingState(model, Updater(model, self.world, self.config.updates, self.config.loop.seed, self.grid.timer))

    def _begin_folder(self, recorder: Recorder, epoch: int) -> None:
        with together(self.world):
            if self.folder is not None:
                for line in self.folder.begin(self.record, self.config.reproducible_flags(), epoch):
                    recorder.note(line)
                if self.config.output.tensorboard:
                    recorder.open_tensorboard(epoch + 1)

    def _final_scores(self, state: TrainingState) -> dict[str, float]:
        if state.best is not None:
            state.model.load_state_dict(state.best.weights)
        if not state.is_finite():
            raise diverged(f"the weights are not finite after epoch {state.epoch}")
        if not self.config.loop.eval_every:
            return {}
        with self.grid.timer.direction("final evaluation"):
            return self.learner.final_scores()

    def _finish(self, summary: dict[str, Any], scores: dict[str, float]) -> None:
        with together(self.world):
            if self.folder is not None:
                write_atomically(self.folder.path / MODEL, encode(self.learner.model.state_dict(), {"format": "pt"}))
                write_json(self.folder.path / SUMMARY, summary)
        self.console.show_summary(summary, scores)
        for warning in self.learner.warnings(scores):
            self.console.warn(warning)
