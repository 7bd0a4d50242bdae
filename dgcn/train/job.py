"""One training job, from a connected world to a finished RUN folder."""

from __future__ import annotations

import math
import time
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from signal import Signals
from statistics import median
from typing import Any

from dgcn._util.files import json_file
from dgcn._util.metric_names import chosen_metric
from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError, UsageError
from dgcn.grid import Grid
from dgcn.launch import StopSignals
from dgcn.layout import GridShape
from dgcn.partition.ready import settled_flags
from dgcn.runs.assembly import assembled
from dgcn.runs.checkpoints import all_finite
from dgcn.runs.console import Console
from dgcn.runs.folder import Files
from dgcn.runs.gpu_shortage import explaining_shortage
from dgcn.runs.record import CONFIG, FORMAT_VERSION, MODEL, RECORD, SEEN, SUMMARY
from dgcn.runs.tensor_file import Tensors
from dgcn.runs.weights import Weights, load_weights, model_sha256, weights_file
from dgcn.train import schedules
from dgcn.train.callbacks import Callbacks
from dgcn.train.config import TrainConfig
from dgcn.train.cuda_graph import StepGraph
from dgcn.train.grid_choice import choose_grid
from dgcn.train.kept import Kept
from dgcn.train.loop import Observer, diverged, has_diverged, rehearse, run_epochs, validate
from dgcn.train.phases import PhaseTotals
from dgcn.train.preparation import Preparation
from dgcn.train.recorder import Recorder, Tally
from dgcn.train.replay import Replay
from dgcn.train.starting_point import Earlier
from dgcn.train.state import TrainingState, copy_weights
from dgcn.train.stationary import StationaryLearner
from dgcn.train.summary import describe_job
from dgcn.train.updates import Updater


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    """As in summary.json; empty if a signal ended the run."""
    folder: str
    """On rank 0's host."""
    signal: int = 0


def train(
    world: Communicator, config: TrainConfig, graph: StepGraph | None = None, kept: Kept | None = None
) -> Outcome:
    """Collective. `graph` records the step in place of a CUDA graph, and `kept` passes work on to the next job."""
    kept = kept or Kept()
    started, sent_before = time.perf_counter(), world.traffic.sent.copy()
    console = Console(speaks=world.rank == 0, quiet=config.output.quiet)
    with ExitStack() as stack:
        start = Preparation(world, config, console, stack, kept)
        summary, folder = gather_json(world, [start.earlier.summary, start.folder and str(start.folder.path)])[0]
        if summary:
            console.say("finished", f"already, after {summary['epochs']} epochs; nothing is left to do")
            return Outcome(summary, folder)
        job = _Job(world, start, console, graph, kept)
        with StopSignals() as signals, job.explaining_shortage():
            summary, signal = job.run(signals, started, sent_before)
        return Outcome(summary, folder, signal)


class _Job:
    def __init__(
        self, world: Communicator, start: Preparation, console: Console, step_graph: StepGraph | None, kept: Kept
    ) -> None:
        """Lays the graph out on the grid."""
        self.world, self.start, self.console = world, start, console
        self.config, self.folder, self.kept = start.config, start.folder, kept
        graph, self.record = start.prepare_graph()
        self.graph = graph
        seen, self.withheld = start.account(graph)
        self.seen_checksum = seen.checksum if start.lists_seen else None
        if any(self.withheld.values()):
            counts = f"{self.withheld['val']:,} validation and {self.withheld['test']:,} test vertices"
            console.say("note", f"{counts} are not scored, since the starting weights have seen them")
        if not graph.has_features:
            console.say("note", "the embedding takes the place of the features")
        for part in ("feature", "target"):
            if f"{part}_mean" in graph.scaling:
                console.say("note", f"the model learns on rescaled {part}s; scores and predictions keep their units")

        self._known: dict[Any, Any] = kept.get("of the store", None, dict)
        shape, reason = (start.fixed_grid, "as asked") if start.fixed_grid else self._chosen_grid()
        self.grid = kept.get("grid", shape, lambda: Grid(world, shape))
        if world.size > 1:
            self.console.say("grid", f"{self.grid.shape} over {world.transport}: {reason}")
        with self.explaining_shortage():
            self.learner = schedules.make_learner(self.grid, graph, self.config, self.record, start.users, kept)
        if graph.has_features:  # A graph that was kept has not read them again.
            self._known["statistics"] = graph.feature_statistics() or self._known.get("statistics")
            self.record = replace(self.record, feature_statistics=self._known["statistics"])
        self.files: Files = {
            RECORD: partial(json_file, {"format_version": FORMAT_VERSION, **vars(self.record)}),
            CONFIG: partial(json_file, self.config.reproducible_flags()),
            **({SEEN: seen.file} if start.lists_seen else {}),
        }
        if (positive := self.learner.scoring.positive_class) is not None:
            why = "" if self.config.model.positive_class else ", as the rarer one; --positive-class names the other"
            console.say("note", f"the positive class is {positive!r}{why}")
        self.console.say("kernel", self.learner.kernel.description)
        self.replay = Replay(self.learner, self.grid, self.config, console.warn, step_graph)
        self.callbacks = Callbacks(world, self.config.callback)

    def _chosen_grid(self) -> tuple[GridShape, str]:
        config, choices = self.config, self._known
        if (key := (config.model, config.product, config.loop.eval_every)) not in choices:
            with self.graph.keeping_edges() if self.world.size > 1 else nullcontext():
                choices[key] = choose_grid(self.world, self.graph, config)
        return choices[key]

    def explaining_shortage(self) -> AbstractContextManager[None]:
        return explaining_shortage(self.grid, self.graph, self.config.flags(), self.graph.facts.num_classes)

    def run(self, signals: StopSignals, started: float, sent_before: Counter[str]) -> tuple[dict[str, Any], int]:
        """Returns the summary, or else the signal that ended the run."""
        config, grid, learner = self.config, self.grid, self.learner
        state = self._first_state()
        phases = PhaseTotals(grid)
        with closing(Recorder(phases, grid, config, self.record, self.folder, self.console)) as recorder:
            recorder.begin(self.files, state.epoch)
            setup_seconds, setup_sent = time.perf_counter() - started, self.world.traffic.sent - sent_before

            repeats = [Tally(phases) for _ in range(config.loop.runs - 1)]
            for number, tally in enumerate(repeats, 1):
                self.console.say("run", f"{number} of {config.loop.runs}")
                initial = copy_weights(learner.model)
                if signal := self._run_epochs(state, tally, signals):
                    self.console.warn(f"{Signals(signal).name} stopped run {number}; only the last run is ever saved")
                    return {}, signal
                state.updater.close()
                learner.model.load_state_dict(initial)
                state = self._new_state()

            self.console.start_epochs(state.epoch, config.loop.epochs)
            signal = self._run_epochs(state, recorder, signals)
        if state.updater.drain() and config.loop.eval_every and not signal:
            validate(learner, state, grid)  # A held update has made weights that no epoch has scored.
        if signal:
            hint = f"; to continue, run it again with --resume --out {self.folder.path}" if self.folder else ""
            self.console.warn(f"{Signals(signal).name} stopped the run, which is saved at epoch {state.epoch}{hint}")
            return {}, signal

        scores, facts = self._final_scores(state, recorder.saved_epoch), self.start.store.facts
        threshold = scores.pop("threshold", None)
        runs = [seconds for tally in (*repeats, recorder) if (seconds := tally.median_seconds) is not None]
        summary = {
            "format_version": FORMAT_VERSION,
            "test_accuracy": None,
            "val_accuracy": None,
            **scores,
            "metric": chosen_metric(config.model.metric, facts.task, facts.num_classes),
            "positive_class": learner.scoring.positive_class,
            "threshold": threshold,
            "withheld": self.withheld,
            "epochs": state.epoch,
            "best_epoch": state.best_epoch,
            "stopped_early": state.epoch < config.loop.epochs,
            "epoch_seconds": median(runs) if runs else None,
            "runs": runs,
            "epoch_bytes": recorder.bytes,
            "setup_seconds": setup_seconds,
            **({"timing": phases.across_ranks()} if config.loop.timing else {}),
            "replayed_epochs": self.replay.epochs,
            "replay_obstacle": self.replay.obstacle,
            "reducer": state.updater.statistics(),
            "graph": self.record.facts,
            "config": config.flags() | settled_flags(self.start.store) | {"rescale": bool(self.record.scaling)},
            **describe_job(grid, learner.kernel, setup_sent),
        }
        self._finish(summary, scores)
        return summary, 0

    def _run_epochs(self, state: TrainingState, observer: Observer, signals: StopSignals) -> int:
        signal = run_epochs(self.learner, state, self.grid, self.config, observer, signals, self.replay, self.callbacks)
        self.replay.release()  # The final scores need its memory, and a further run has another optimiser.
        return signal

    def _first_state(self) -> TrainingState:
        world, config, start = self.world, self.config, self.start
        checkpoint, origin = start.earlier.checkpoint, start.origin
        start.earlier, start.origin = Earlier(), None  # the files' tensors need not outlive this call
        resuming = gather_json(world, checkpoint is not None)[0]
        if config.output.init_from is not None and not resuming:
            load_weights(world, self.learner.model, origin.weights if origin else None)
        first_loss = math.inf
        if config.loop.epochs:  # A new run needs only the plans, which an earlier job may have made.
            plans = object() if resuming else (config.product.schedule, config.model.architecture() | {"hidden": 0})
            first_loss = self.kept.get("rehearsal", plans, partial(self._rehearse, resuming))
        if config.loop.patience and not self.learner.scoring.validates:
            held_out = "edges" if self.graph.facts.task == "link" else "vertices"
            raise UsageError(f"--patience needs validation {held_out}, and this graph has none")
        state = self._new_state()
        if not resuming:
            return state
        first_weights = copy_weights(state.model)
        state.restore(world, checkpoint)
        self.console.say("resuming", f"after epoch {state.epoch}")
        if not config.loop.eval_every:
            state.best = None  # It would stay the best for good, and the further epochs would be lost.
        earlier_rate = state.updater.saved_rate or (config.source.flags.get("lr", 0) if config.source else 0)
        if config.updates.lr < earlier_rate and has_diverged(self.learner, self.grid, first_loss):
            return self._recovered(state, first_weights, first_loss)
        return state

    def _rehearse(self, resuming: bool) -> float:
        learner = self.learner
        if isinstance(learner, StationaryLearner) and not resuming:
            learner = learner.understudy()
        return rehearse(learner, self.grid)

    def _recovered(self, state: TrainingState, first_weights: Tensors, first_loss: float) -> TrainingState:
        """No rate brings diverged weights back, so the run goes on from sound ones, with a new optimiser."""
        state.updater.close()
        best = state.best
        if best is not None:
            state.model.load_state_dict(best.weights)
        if best is None or has_diverged(self.learner, self.grid, first_loss):
            best = None
            state.model.load_state_dict(first_weights)
            if (origin := self.config.output.init_from) is not None:
                with together(self.world):
                    weights = Weights.read(Path(origin).expanduser(), self.console.warn) if self.folder else None
                    if weights is not None and self.record.identity["init_sha256"] not in (None, weights.sha256):
                        raise DataError(f"the run has diverged, and {origin} no longer holds its first weights")
                load_weights(self.world, state.model, weights)
        sound = "the first weights" if best is None else f"those of epoch {best.epoch}"
        self.console.warn(f"the weights of epoch {state.epoch} have diverged, so the run goes on from {sound}")
        return replace(self._new_state(), epoch=state.epoch, best=best)

    def _new_state(self) -> TrainingState:
        model, updates, sharded = self.learner.model, self.start.updates, self.learner.on_sharded_rows
        updater = Updater(model, self.world, updates, self.config.loop.seed, self.grid.timer, on_sharded_rows=sharded)
        return TrainingState(model, updater)

    def _final_scores(self, state: TrainingState, saved_epoch: int) -> dict[str, float]:
        if state.best is not None:
            state.model.load_state_dict(state.best.weights)
        if not all(gather_json(self.world, all_finite(state.model.state_dict()))):
            raise diverged(f"the weights are not finite after epoch {state.epoch}", saved_epoch)
        if not self.config.loop.eval_every:
            return {}
        with self.grid.timer.direction("final evaluation"):
            return self.learner.final_scores()

    def _finish(self, summary: dict[str, Any], scores: dict[str, float]) -> None:
        with assembled(self.world, self.learner.model, self.learner.model.state_dict()) as weights:
            if self.folder is not None:
                self.folder.sync_metrics()
                self.folder.write(MODEL, weights_file(weights, self.record.scaling, self.seen_checksum))
                summary["model_sha256"] = model_sha256(self.folder.path)
                self.folder.write(SUMMARY, json_file(summary))
        summary["model_sha256"] = gather_json(self.world, summary.get("model_sha256"))[0]
        self.console.show_summary(summary, scores)
        for warning in self.learner.scoring.warnings(scores):
            self.console.warn(warning)
