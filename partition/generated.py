"""Seeded data that no file holds: random features and labels, and the graph called synthetic."""

from __future__ import annotations

import numpy as np

from dgcn.partition.entries import Entries
from dgcn.partition.hashing import keyed_words, random_words, unit_interval
from dgcn.partition.id_keys import id_keys
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges, FeatureBlocks, Features, Labels, RawGraph
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.spill import spans

DEFAULT_RANDOM_FEATURES = 128

_VERTICES, _EDGES, _WIDTH, _CLASSES = 4000, 32_000, 64, 8
_HOMOPHILY, _SIGNAL = 0.6, 0.15


def random_features(ids: VertexIds, width: int, seed: int, by_id: bool, context: Context) -> Features:
    def blocks() -> FeatureBlocks:
        for start, stop in spans(len(ids), context.workspace.block_rows(4 * width)):
            vertices = np.arange(start, stop)
            yield vertices, _noise(ids.keys(vertices) if by_id else id_keys(vertices), width, seed, "features")

    context.note(f"the {width:,} features are random (uniform, variance 1, seed {seed})")
    return Features("the random features", width, blocks, random_seed=seed, random_by_id=by_id)


def random_labels(ids: VertexIds, classes: int, context: Context) -> Labels:
    request, vertices = context.request, np.arange(len(ids))
    keys = id_keys(vertices) if request.legacy else ids.keys(vertices)
    values = keyed_words(keys, request.data_seed, "labels") % np.uint64(classes)
    context.used.add("data_seed")
    context.note(f"the labels are random ({classes:,} classes), so accuracy means nothing")
    return Labels("the random labels", values.astype(np.int64), list(map(str, range(classes))), "multiclass")


def synthetic_graph(context: Context) -> RawGraph:
    """A block model with skewed degrees, whose features hint at the class too weakly to do without the edges."""
    seed, members = context.request.data_seed, _VERTICES // _CLASSES

    def uniform(count: int, purpose: str) -> np.ndarray:
        return unit_interval(random_words(0, count, seed, purpose))

    source_class = (uniform(_EDGES, "source class") * _CLASSES).astype(np.int64)
    any_class = (uniform(_EDGES, "target class") * _CLASSES).astype(np.int64)
    target_class = np.where(uniform(_EDGES, "inside") < _HOMOPHILY, source_class, any_class)
    sources = (np.square(uniform(_EDGES, "source")) * members).astype(np.int64) * _CLASSES + source_class
    targets = (uniform(_EDGES, "target") * members).astype(np.int64) * _CLASSES + target_class
    edges = Entries.of(sources, targets).select(sources != targets)
    both_ways = Entries(np.unique(np.concatenate([edges.keys, edges.transposed().keys])))

    vertices = np.arange(_VERTICES)
    labels = vertices % _CLASSES
    features = _noise(id_keys(vertices), _WIDTH, seed, "noise") + _SIGNAL * _noise(
        id_keys(labels), _WIDTH, seed, "means"
    )
    roles = np.array([TRAIN, VALIDATION, TEST], np.uint8)[np.searchsorted([0.4, 0.6], uniform(_VERTICES, "roles"))]
    context.used.add("data_seed")
    context.note("the graph is synthetic: a seeded block model")
    return RawGraph(
        VertexIds(range(_VERTICES)),
        Edges("synthetic", lambda: iter([both_ways]), len(both_ways.keys)),
        Features("synthetic", _WIDTH, lambda: iter([(vertices, features.copy())])),
        Labels("synthetic", labels),
        roles[:, None],
    )


def _noise(keys: np.ndarray, width: int, seed: int, purpose: str) -> np.ndarray:
    """A float32 row with mean 0 and variance 1 for each key. Each random word gives four values."""
    words = -(-width // 4)
    pieces = keyed_words(keys[:, None] * np.uint64(words) + np.arange(words, dtype=np.uint64), seed, purpose).view(
        "<i2"
    )
    return (pieces[:, :width] + np.float32(0.5)) * np.float32(3**0.5 / 32768)
