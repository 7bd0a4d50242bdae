"""A row for each vertex: its class, probabilities or embedding."""

from __future__ import annotations

import math

import pyarrow as pa
import torch
from torch import Tensor

from dgcn.nn import probabilities
from dgcn.partition.store import Store
from dgcn.predict.options import ResultOptions
from dgcn.predict.stream import Delivery, Rows, Stream
from dgcn.trained.graphs import has_real_splits
from dgcn.trained.inference import Inference

_VALUES_AT_ONCE = 1 << 20
_IDS_AT_ONCE = 1 << 16


def own_ids(store: Store, positions: range) -> pa.Array:
    """In pieces, since text is read as Python's objects."""
    starts = positions[::_IDS_AT_ONCE] or [positions.start]
    parts = (store.read_ids(start, min(start + _IDS_AT_ONCE, positions.stop)) for start in starts)
    return pa.concat_arrays([pa.array(ids, pa.large_string() if ids.dtype == object else pa.int64()) for ids in parts])


def vertex_pieces(inference: Inference, ids: pa.Array, options: ResultOptions, to: Delivery) -> Stream:
    """Collective."""
    run, graph, store = inference.run, inference.graph, inference.store
    task = run.facts["task"]
    # For links, the model's outputs are themselves the vectors that matter.
    outputs = inference.outputs(hidden=options.output == "embeddings" and task != "link")
    tensors = {"origins": graph.origins}
    if options.threshold:
        chances = probabilities(outputs, task)[:, run.positive_class].double()
        chosen = torch.where(chances >= run.threshold(options.threshold), run.positive_class, 1 - run.positive_class)
    tensors |= _columns(outputs, task, options.output) | ({"predictions": chosen} if options.threshold else {})
    if options.with_labels:
        roles = graph.train_mask + 2 * graph.val_mask + 3 * graph.test_mask
        tensors |= {"labels": graph.y, "splits": roles * has_real_splits(run.stored, store)}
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
