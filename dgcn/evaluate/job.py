"""One evaluation, from a connected world to its scores."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgcn._util.files import to_json
from dgcn._util.metric_names import chosen_metric, usual_metrics
from dgcn._util.stdout import say
from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError, UsageError
from dgcn.evaluate.options import EvaluateConfig, ScoreOptions
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.nn.objective import SliceObjective, probabilities
from dgcn.partition.request import GraphRequest
from dgcn.partition.source import TEST
from dgcn.runs.console import Console
from dgcn.runs.origin import seen_by
from dgcn.runs.seen import Seen, marks_of
from dgcn.runs.start_up import open_everywhere, require_same_flags
from dgcn.trained.graphs import has_real_splits, open_graph
from dgcn.trained.inference import Inference, require_fitting_graph
from dgcn.trained.run import TrainedRun


def evaluate(world: Communicator, config: EvaluateConfig) -> None:
    """Collective."""
    result = score(world, config)
    if world.rank == 0 and config.scores.json:
        say(to_json(result, indent=2))
    elif world.rank == 0:
        _show(result)


def score(world: Communicator, config: EvaluateConfig) -> dict[str, Any]:
    """What `--json` prints, on every rank. Collective."""
    options = config.scores
    console = Console(speaks=world.rank == 0, quiet=options.quiet or options.json)
    require_same_flags(world, asdict(options) | asdict(config.data))
    grid = Grid(world, None if options.grid == "auto" else options.grid)
    run = TrainedRun(world, options.folder, options.model or config.module, console.warn)
    task, classes = run.facts["task"], run.facts["num_classes"]
    if task == "link":
        raise UsageError(f"{run.path} predicts links, whose scores are in its summary.json; evaluate is for labels")
    run.require_finished()
    threshold = _threshold(run, options, console)
    request = _with_label_column(config.data, run)
    store = open_everywhere(world, lambda: open_graph(run.stored, request, True, console.talks), console)
    if not store.facts.has_labels:
        raise UsageError(f"{store.path} has no labels to score; give them with --labels or --label-column")
    if options.test_only and not has_real_splits(run.stored, store):
        raise UsageError("--test-only needs a test set, and this graph has none of its own; give --splits")
    require_fitting_graph(grid, run, store)
    seen = outside_timeout(world, lambda: seen_by(run.stored, store) if world.rank == 0 else Seen())

    with ExitStack() as stack:
        inference = Inference(grid, run, store, options.kernel, seen, console, stack)
        mask, counts = _unseen(inference, options.test_only)
        graph, outputs = inference.graph, inference.outputs()
        graph.positive_class = run.positive_class
        metric = chosen_metric(run.settings.metric, task, classes)
        scores = SliceObjective(graph, mask).scores(outputs, [metric, *usual_metrics(task, classes), "loss"])
    return {
        "run": str(run.path),
        "store": str(store.path),
        "vertices": counts,
        "metric": metric,
        "scores": {name: value if math.isfinite(value) else None for name, value in scores.items()},
        "threshold": threshold and threshold | _at_threshold(inference, outputs[mask], mask, threshold["value"]),
        "moved_features": inference.moved,
    }


def _with_label_column(request: GraphRequest, run: TrainedRun) -> GraphRequest:
    """New tables hold their labels under the name that training was given, whatever else is called `label` there."""
    column = run.stored.flags.get("label_column")
    is_name = column and not re.fullmatch("[-0-9,]+", column)
    names_tables = request.edges and (request.labels or request.features)
    return replace(request, label_column=request.label_column or column) if is_name and names_tables else request


def _threshold(run: TrainedRun, options: ScoreOptions, console: Console) -> dict[str, Any] | None:
    if not run.has_two_classes and options.threshold is None:
        return None
    asked = options.threshold or "validation"
    if options.threshold is None and run.summary.get("threshold") is None:
        console.warn(f"{run.path} has chosen no threshold, so precision and recall are at 0.5")
        asked = "0.5"
    return {
        "value": run.threshold(asked),
        "chosen_on_validation": asked == "validation",
        "positive_class": run.class_names[run.positive_class],
    }


def _unseen(inference: Inference, test_only: bool) -> tuple[Tensor, dict[str, int]]:
    """The vertices to score, and how many there are of each kind."""
    graph, store = inference.graph, inference.store
    world, y = graph.grid.world, graph.y
    labelled = y >= 0 if store.facts.task == "multiclass" else ~y.isnan().all(1)
    with together(world):
        marks = marks_of(store, graph.positions.start, graph.positions.stop)
    roles = labelled.cpu().numpy()[:, None] * np.uint8(TEST)
    seen = torch.from_numpy(inference.seen.spoils(marks, roles)[:, 0]).to(y.device)
    mask = labelled & ~seen & (graph.test_mask if test_only else True)
    totals = np.sum(gather_json(world, [len(y), *(int(each.sum()) for each in (labelled, seen, mask))]), axis=0)
    counts = dict(zip(("all", "labelled", "seen", "scored"), totals.tolist(), strict=True))
    if not counts["scored"]:
        cause = f"it has trained on, or was chosen by, {counts['seen']:,} of the {counts['labelled']:,} with a label"
        raise DataError(f"no {'test ' * test_only}vertex is left to score {inference.run.path}: {cause}")
    return mask, counts


def _at_threshold(inference: Inference, outputs: Tensor, mask: Tensor, threshold: float) -> dict[str, Any]:
    graph = inference.graph
    predicted = probabilities(outputs, "multiclass")[:, graph.positive_class].double() >= threshold
    actual = graph.y[mask] == graph.positive_class
    own = [int(each.sum()) for each in (predicted & actual, predicted, actual)]
    right, called, members = np.sum(gather_json(graph.grid.world, own), axis=0).tolist()
    return {
        "precision": right / called if called else None,
        "recall": right / members if members else None,
        "f1": 2 * right / (called + members) if called + members else None,
        "predicted_positive": called,
    }


def _show(result: dict[str, Any]) -> None:
    """Also under --quiet, since it is the command's output."""

    def listed(scores: dict[str, Any], names: Any) -> str:
        return "  ".join(f"{name} {'undefined' if scores[name] is None else f'{scores[name]:.4f}'}" for name in names)

    console, counts = Console(speaks=True, quiet=False), result["vertices"]
    console.say("scored", "{scored:,} of {labelled:,} labelled vertices; the run has seen {seen:,}".format(**counts))
    console.say("scores", listed(result["scores"], result["scores"]))
    if cut := result["threshold"]:
        origin = ", chosen on the validation set" if cut["chosen_on_validation"] else ""
        console.say("threshold", f"{cut['value']:.4g} for the class {cut['positive_class']!r}{origin}")
        console.say("", listed(cut, ("precision", "recall", "f1")))
