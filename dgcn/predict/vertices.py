"""A row for each vertex: its class, probabilities or embedding."""

from __future__ import annotations

import math

import pyarrow as pa
import torch
from torch import Tensor

from dgcn.comm import together
from dgcn.errors import DataError
from dgcn.graph import LocalGraph
from dgcn.nn import probabilities
from dgcn.nn.models import Model, inputs_of
from dgcn.partition.ready import settled_flags
from dgcn.partition.store import Store
from dgcn.predict.options import ResultOptions
from dgcn.predict.stream import Delivery, Rows, Stream
from dgcn.runs.graph import is_own
from dgcn.runs.scaling import target_units
from dgcn.runs.stored import StoredRun

_VALUES_AT_ONCE = 1 << 20
_IDS_AT_ONCE = 1 << 16


def own_ids(store: Store, positions: range) -> pa.Array:
    """In pieces, since text is read as Python's objects."""
    starts = positions[::_IDS_AT_ONCE] or [positions.start]
    parts = (store.read_ids(start, min(start + _IDS_AT_ONCE, positions.stop)) for start in starts)
    return pa.concat_arrays([pa.array(ids, pa.large_string() if ids.dtype == object else pa.int64()) for ids in parts])


def infer(
    model: Model, graph: LocalGraph, store: Store, hidden: bool = False, units: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Collective."""
    with torch.no_grad(), graph.grid.timer.phase("inference"):
        outputs = (model.embed if hidden else model)(inputs_of(model, graph), graph)
    if units is not None:
        outputs = outputs.float().mul_(units[1]).add_(units[0])
    with together(graph.grid.world):
        # The extremes show any value that is not finite, and unlike `isfinite` they need no copy.
        if outputs.numel() and not torch.stack(outputs.aminmax()).isfinite().all():
            raise DataError(f"the model's outputs are not finite: the features in {store.path} are too large for it")
    return outputs


def vertex_pieces(
    model: Model, graph: LocalGraph, ids: pa.Array, run: StoredRun, store: Store, options: ResultOptions, to: Delivery
) -> Stream:
    """Collective."""
    task = run.record.facts["task"]
    units = target_units(run.record.scaling, graph.grid.device) if options.output == "classes" else None
    # For links, the model's outputs are themselves the vectors that matter.
    outputs = infer(model, graph, store, options.output == "embeddings" and task != "link", units)
    tensors = {"origins": graph.origins, **_columns(outputs, task, options.output)}
    if options.with_labels:
        # Splits that were drawn for another graph say nothing about this run.
        in_splits = is_own(run, store) or not settled_flags(store)["split_fractions"]
        roles = graph.train_mask + 2 * graph.val_mask + 3 * graph.test_mask
        tensors |= {"labels": graph.y, "splits": roles * in_splits}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    width = sum(math.prod(array.shape[1:]) for array in arrays.values())
    return store.facts.num_vertices, to.pieces(Rows(ids, arrays), width)


def _columns(outputs: Tensor, task: str, output: str) -> dict[str, Tensor]:
    """Probabilities take the place of `outputs`, which with many classes are most of a rank's memory."""
    if output == "embeddings":
        return {"embeddings": outputs.float()}
    predictions = (
        outputs.argmax(1) if task == "multiclass" else outputs > 0 if task == "multilabel" else outputs.float()
    )
    if output == "classes":
        return {"predictions": predictions}
    outputs = outputs.float()
    for block in outputs.split(max(1, _VALUES_AT_ONCE // outputs.shape[1])):
        block.copy_(probabilities(block, task))
    return {"predictions": predictions, "probabilities": outputs}
