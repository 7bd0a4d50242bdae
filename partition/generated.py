"""Seeded data that no file holds: random features and labels, and the graph called synthetic."""

from __future__ import annotations

import numpy as np

from dgcn.partition.entries import Entries
from dgcn.partition.hashing import random_words
from dgcn.partition.ids import VertexIds
from dgcn.partition.raw import Context, Edges, FeatureBlocks, Features, Labels, RawGraph
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.spill import spans

DEFAULT_RANDOM_FEATURES = 128

_VERTICES, _EDGES, _WIDTH, _CLASSES = 4000, 32_000, 64, 8
_HOMOPHILY, _SIGNAL = 0.6, 0.15


def random_features(count: int, width: int, seed: int, context: Context) -> Features:
    def blocks() -> FeatureBlocks:
        for start, stop in spans(count, context.workspace.block_rows(4 * width)):
            yield np.arange(start, stop), _noise(start, stop, width, seed, "features")

    context.note(f"the {width:,} features are random (uniform, variance 1, seed {seed})")
    return Features("the random features", width, blocks, random_seed=seed)


def random_labels(count: int, classes: int, context: Context) -> Labels:
    values = random_words(0, count, context.request.data_seed, "labels") % np.uint64(classes)
    context.note(f"the labels are random ({classes:,} classes), so accuracy means nothing")
    return Labels("the random labels", values.astype(np.int64), list(map(str, range(classes))), "multiclass")


def synthetic_graph(context: Context) -> RawGraph:
    """A block model with skewed degrees, whose features hint at the class too weakly to do without the edges."""
    seed, members = context.request.data_seed, _VERTICES // _CLASSES

    def uniform(count: int, purpose: str) -> np.ndarray:
        return (random_words(0, count, seed, purpose) >> np.uint64(11)) / 2.0**53

    source_class = (uniform(_EDGES, "source class") * _CLASSES).astype(np.int64)
    any_class = (uniform(_EDGES, "target class") * _CLASSES).astype(np.int64)
    target_class = np.where(uniform(_EDGES, "inside") < _HOMOPHILY, source_class, any_class)
    sources = (np.square(uniform(_EDGES, "source")) * members).astype(np.int64) * _CLASSES + source_class
    targets = (uniform(_EDGES, "target") * members).astype(np.int64) * _CLASSES + target_class
    edges = Entries.of(sources, targets).select(sources != targets)
    both_ways = Entries(np.unique(np.concatenate([edges.keys, edges.transposed().keys])))

    vertices = np.arange(_VERTICES)
    labels = vertices % _CLASSES
    features = (
        _noise(0, _VERTICES, _WIDTH, seed, "noise") + _SIGNAL * _noise(0, _CLASSES, _WIDTH, seed, "means")[labels]
    )
    roles = np.array([TRAIN, VALIDATION, TEST], np.uint8)[np.searchsorted([0.4, 0.6], uniform(_VERTICES, "roles"))]
    context.note("the graph is synthetic: a seeded block model")
    return RawGraph(
        VertexIds(range(_VERTICES)),
        Edges("synthetic", lambda: iter([both_ways]), len(both_ways.keys)),
        Features("synthetic", _WIDTH, lambda: iter([(vertices, features.copy())])),
        Labels("synthetic", labels),
        roles[:, None],
    )


def _noise(start: int, stop: int, width: int, seed: int, purpose: str) -> np.ndarray:
    """These rows of a float32 matrix with mean 0 and variance 1. Each random word gives four values."""
    words = -(-width // 4)
    pieces = random_words(start * words, stop * words, seed, purpose).view("<i2").reshape(stop - start, -1)
    return (pieces[:, :width] + np.float32(0.5)) * np.float32(3**0.5 / 32768)
