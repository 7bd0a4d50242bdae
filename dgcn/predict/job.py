"""One prediction job, from a connected world to a finished file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from dgcn._util.arguments import options_from
from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import broadcast_bytes
from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.errors import DataError, UsageError
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.nn import probabilities
from dgcn.nn.models import Model
from dgcn.partition.ready import settled_flags
from dgcn.partition.store import Store
from dgcn.predict.attention import attention_pieces
from dgcn.predict.columns import Columns
from dgcn.predict.options import PredictConfig, ResultOptions
from dgcn.predict.stream import Rows, pieces
from dgcn.predict.trained import class_names, open_graph, read_run
from dgcn.predict.writers import Writer, output_paths, refuse_to_destroy
from dgcn.runs.console import Console
from dgcn.runs.gpu_shortage import explaining_shortage
from dgcn.runs.graph import is_own, require_edge_weights, require_same_random_features
from dgcn.runs.models import make_model
from dgcn.runs.origin import seen_by
from dgcn.runs.prepared import PreparedGraph
from dgcn.runs.record import SEEN
from dgcn.runs.scaling import target_units
from dgcn.runs.seen import Seen
from dgcn.runs.start_up import open_everywhere, require_same_flags
from dgcn.runs.stored import StoredRun
from dgcn.runs.weights import Weights, load_weights


def predict(world: Communicator, config: PredictConfig) -> None:
    """Collective."""
    options = config.result
    console = Console(speaks=world.rank == 0, quiet=options.quiet)
    require_same_flags(world, asdict(options) | asdict(config.data))
    grid = Grid(world, None if options.grid == "auto" else options.grid)
    run = read_run(world, Path(options.run).expanduser())
    facts, settings = run.record.facts, options_from(ModelOptions, run.flags)
    if options.output == "probabilities" and facts["task"] == "regression":
        raise UsageError(f"{run.path} is a regression, which has no probabilities; leave out --output")
    if options.output == "attention" and settings.model not in ATTENTION:
        raise UsageError(f"{run.path} is a {settings.model} model, which has no attention; leave out --output")
    model = make_model(settings, facts["num_features"], facts["num_classes"], seed=0).to(grid.device).eval()
    with together(world):
        weights = Weights.read(run.path, console.warn) if world.rank == 0 else None
    load_weights(world, model, weights)

    with ExitStack() as stack:
        writer = None
        with together(world):
            if world.rank == 0:  # before the work, so that a bad --out costs none
                refuse_to_destroy(options, config.data.paths)
                writer = Writer(stack, options)
        store = open_everywhere(
            world, lambda: open_graph(run, config.data, options.with_labels, console.talks), console
        )
        if options.with_labels and store.facts.task == "unlabelled":
            raise UsageError(f"--with-labels needs labels, and {store.path} has none")
        dtype = torch.bfloat16 if run.flags.get("dtype") == "bf16" and options.kernel != "native" else torch.float32
        split = settings.split if settings.split < store.facts.num_splits else 0
        seen = outside_timeout(world, lambda: _check_graph(run, store, options) if world.rank == 0 else Seen())
        source = PreparedGraph(store, run.record.scaling, Seen.decode(broadcast_bytes(world, seen.encode())))
        flags = {**run.flags, "kernel": options.kernel, "split": split}
        stack.enter_context(explaining_shortage(grid, store, flags, facts["num_classes"], training=False))
        graph = LocalGraph(grid, source, kernel=options.kernel, dtype=dtype, split=split)
        with together(world):
            names = store.read_ids(graph.positions.start, graph.positions.stop)
            ids = pa.array(names, pa.large_string() if names.dtype == np.object_ else pa.int64())
        total, id_length = store.facts.num_vertices, max(gather_json(world, _longest(ids)))
        if options.output == "attention":
            total, stream = attention_pieces(model, graph, ids)
        else:
            stream = _vertex_pieces(model, graph, ids, run, store, options)

        columns = Columns(facts["task"], class_names(run), options.output)
        with grid.timer.phase("writing predictions"):
            for rows in stream:
                with together(world):
                    if writer is not None and rows is not None:
                        writer.write(rows, columns, total, id_length)
            with together(world):
                stack.close()
    for note in writer.notes() if writer else []:
        console.say("note", note)
    unit = "edges" if options.output == "attention" else "vertices"
    console.say("wrote", f"{' and '.join(map(str, output_paths(options)))}: {total:,} {unit}")


def _vertex_pieces(
    model: Model, graph: LocalGraph, ids: pa.Array, run: StoredRun, store: Store, options: ResultOptions
) -> Iterator[Rows | None]:
    grid = graph.grid
    with torch.no_grad(), grid.timer.phase("inference"):
        outputs = model.embed(graph.x, graph) if options.output == "embeddings" else model(graph.x, graph)
    if options.output == "classes" and (units := target_units(run.record.scaling, grid.device)):
        outputs = outputs.float() * units[1] + units[0]
    # Splits that were drawn for another graph say nothing about this run.
    in_splits = is_own(run, store) or not settled_flags(store)["split_fractions"]
    with together(grid.world):
        arrays = _own_arrays(store, graph, outputs.float(), run.record.facts["task"], options, in_splits)
    return pieces(grid.world, Rows(ids, arrays), store.facts.num_vertices, outputs.shape[1])


def _check_graph(run: StoredRun, store: Store, options: ResultOptions) -> Seen:
    """Returns the vertices that `--with-labels` may not show as held out."""
    require_edge_weights(run, store)
    require_same_random_features(run, store)
    if not options.with_labels:
        return Seen()
    if is_own(run, store):
        return Seen.read(run.path / SEEN) if run.record.identity.get("init_sha256") else Seen()
    return Seen() if settled_flags(store)["split_fractions"] else seen_by(run, store)


def _own_arrays(
    store: Store, graph: LocalGraph, outputs: Tensor, task: str, options: ResultOptions, in_splits: bool
) -> dict[str, np.ndarray]:
    if not outputs.isfinite().all():
        raise DataError(f"the model's outputs are not finite: the features in {store.path} are too large for it")
    tensors = {"origins": graph.origins}
    if options.output == "embeddings":
        tensors["embeddings"] = outputs
    else:
        tensors["predictions"] = (
            outputs.argmax(1) if task == "multiclass" else outputs > 0 if task == "multilabel" else outputs
        )
    if options.output == "probabilities":
        tensors["probabilities"] = probabilities(outputs, task)
    if options.with_labels:
        roles = graph.train_mask + 2 * graph.val_mask + 3 * graph.test_mask
        tensors |= {"labels": graph.y, "splits": roles * in_splits}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _longest(ids: pa.Array) -> int:
    return 0 if pa.types.is_integer(ids.type) else pc.max(pc.utf8_length(ids)).as_py() or 0
