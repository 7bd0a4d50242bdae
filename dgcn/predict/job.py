"""One prediction job, from a connected world to a finished file."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

import dgcn
from dgcn.arguments import options_from
from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError, UsageError
from dgcn.graph import Graph
from dgcn.grid import Grid
from dgcn.nn import probabilities
from dgcn.partition.store import Store
from dgcn.predict.columns import Columns
from dgcn.predict.options import PredictConfig, ResultOptions
from dgcn.predict.stream import Rows, pieces
from dgcn.predict.trained import TrainedRun
from dgcn.predict.writers import Writer, output_paths, refuse_to_destroy
from dgcn.train.console import Console
from dgcn.train.model_flags import ModelOptions
from dgcn.train.models import make_model
from dgcn.train.start_up import open_everywhere, require_same_flags
from dgcn.train.weights import load_weights


def predict(world: Communicator, config: PredictConfig) -> None:
    """Collective."""
    options = config.result
    console = Console(speaks=world.rank == 0, quiet=options.quiet)
    require_same_flags(world, asdict(options) | asdict(config.data))
    grid = Grid(world, None if options.grid == "auto" else options.grid)
    run = TrainedRun.read(world, Path(options.run).expanduser())
    facts, settings = run.record.facts, options_from(ModelOptions, run.flags)
    if options.output == "probabilities" and facts["task"] == "regression":
        raise UsageError(f"{run.path} is a regression, which has no probabilities; leave out --output")
    model = make_model(settings, facts["num_features"], facts["num_classes"], seed=0).to(grid.device).eval()
    load_weights(world, model, run.path, console.warn)

    with ExitStack() as stack:
        writer = None
        with together(world):
            if world.rank == 0:  # before the work, so that a bad --out costs none
                refuse_to_destroy(options, config.data.paths)
                writer = Writer(stack, options)
        store = open_everywhere(world, lambda: run.open_graph(config.data, console.talks), console)
        if options.with_labels and store.facts.task == "unlabelled":
            raise UsageError(f"--with-labels needs labels, and {store.path} has none")
        dtype = torch.bfloat16 if run.flags["dtype"] == "bf16" and options.kernel != "native" else torch.float32
        split = settings.split if settings.split < store.facts.num_splits else 0
        graph = dgcn.distribute(store, grid, kernel=options.kernel, dtype=dtype, split=split)
        with torch.no_grad(), grid.timer.phase("inference"):
            outputs = model.embed(graph.x, graph) if options.output == "embeddings" else model(graph.x, graph)
        with together(world):
            own = _own_rows(store, graph, outputs.float(), facts["task"], options)

        columns = Columns(facts["task"], run.class_names, options.output)
        total, id_length = store.facts.num_vertices, max(gather_json(world, _longest(own.ids)))
        with grid.timer.phase("writing predictions"):
            for rows in pieces(world, own, total, outputs.shape[1]):
                with together(world):
                    if writer is not None and rows is not None:
                        writer.write(rows, columns, total, id_length)
            with together(world):
                stack.close()
    for note in writer.notes() if writer else []:
        console.say("note", note)
    console.say("wrote", f"{' and '.join(map(str, output_paths(options)))}: {total:,} vertices")


def _own_rows(store: Store, graph: Graph, outputs: Tensor, task: str, options: ResultOptions) -> Rows:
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
        tensors |= {"labels": graph.y, "splits": graph.train_mask + 2 * graph.val_mask + 3 * graph.test_mask}
    ids = store.read_ids(graph.positions.start, graph.positions.stop)
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    return Rows(pa.array(ids, pa.large_string() if ids.dtype == np.object_ else pa.int64()), arrays)


def _longest(ids: pa.Array) -> int:
    return 0 if pa.types.is_integer(ids.type) else pc.max(pc.utf8_length(ids)).as_py() or 0
