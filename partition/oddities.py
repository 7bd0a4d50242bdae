"""Results that are rarely meant. They are warnings, kept in the store and shown whenever a command opens it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dgcn.partition.ids import VertexIds
from dgcn.partition.labels import ROLE_NAMES, Targets
from dgcn.partition.raw import Context, FeatureBlocks, Features

_LEAST_VERTICES = 5
"""Among fewer, any pattern may be chance."""
_SAMPLE_ROWS, _SAMPLE_CELLS, _SAMPLE_CLASSES = 1024, 1 << 20, 8


def warn_of_targets(targets: Targets, splits: np.ndarray, drawn: dict[str, Any], context: Context) -> None:
    """`drawn` holds the flags that say what was drawn."""
    fractions = drawn["split_fractions"]
    if targets.task in ("link", "unlabelled") or context.schema is not None or drawn["random_labels"]:
        return
    if targets.task == "multiclass":
        sizes = np.bincount(targets.values[targets.known])
        if (classes := np.count_nonzero(sizes)) >= _LEAST_VERTICES and 2 * classes > sizes.sum():
            context.warn(
                f"{sizes.sum():,} labelled vertices have {classes:,} classes; if these are names or quantities, choose"
                " another --label-column or say --task regression"
            )
    shares = (1, 1, 1) if fractions in (None, "unknown") else map(float, fractions.split(","))
    for (role, name), share in zip(ROLE_NAMES.items(), shares, strict=True):
        if share and not (filled := (splits == role).any(axis=0)).all():
            which = f" of split {np.argmin(filled)}" if len(filled) > 1 else ""
            advice = "give --splits or other --split-fractions" if fractions else "check --splits and --labels"
            context.warn(f"the {name} set{which} is empty; {advice}")


def warn_of_isolation(degrees: np.ndarray, context: Context) -> None:
    isolated = int(np.count_nonzero(degrees == 0))
    if 2 * isolated > len(degrees):
        context.warn(
            f"{isolated:,} of the {len(degrees):,} vertices are isolated; check that the edges are all there, and use"
            " the same ids as the other files"
        )
    elif isolated:
        context.note(f"{isolated:,} vertices are isolated")


def watched_for_leaks(features: Features, ids: VertexIds, targets: Targets, context: Context) -> Features:
    """The same features. Once they have been read, a sample shows whether one is the row number or the label."""
    if features.random_seed is not None or context.schema is not None:
        return features
    width = max((features.width, *targets.values.shape[1:]))
    sample = _sample(targets, max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // width), 2 * _LEAST_VERTICES))
    if len(sample) < _LEAST_VERTICES:
        return features
    slots = np.full(len(ids), -1, np.int16)
    slots[sample] = np.arange(len(sample))

    def blocks() -> FeatureBlocks:
        values, rows, done = np.zeros((len(sample), features.width), np.float32), np.zeros(len(sample), np.int64), 0
        for vertices, block in features.blocks():
            kept = np.flatnonzero(slots[vertices] >= 0)
            values[slots[vertices[kept]]], rows[slots[vertices[kept]]] = block[kept], done + kept
            done += len(vertices)
            yield vertices, block
        numberings = [rows, rows + 1, sample, sample + 1, *([] if ids.is_text else [ids.take(sample)])]
        for columns, what in (
            (_equal_columns(values, np.stack(numberings, axis=1)), "is the vertex's row number or id"),
            (_label_columns(values, targets, sample), "repeats the label, so the scores would mean nothing"),
        ):
            if columns.any():
                first, others = int(np.argmax(columns)), np.count_nonzero(columns) - 1
                title = repr(features.columns[first]) if features.columns else first
                more = f" (like {others:,} more)" if others else ""
                context.warn(f"feature {title}{more} {what}; leave it out, in a table with --feature-columns")

    return replace(features, blocks=blocks)


def _sample(targets: Targets, size: int) -> np.ndarray:
    """Labelled vertices if there are any, with as many of a rare class as of a common one."""
    known = targets.known
    groups: Iterator[np.ndarray] = iter([np.flatnonzero(known if known.any() else ~known)])
    if targets.task == "multiclass":
        sizes = np.bincount(targets.values[known])
        common = np.argsort(-sizes, kind="stable")[: min(_SAMPLE_CLASSES, np.count_nonzero(sizes), size // 4)]
        groups, size = (np.flatnonzero(targets.values == number) for number in common), size // len(common)
    return np.concatenate([group[:: -(-len(group) // size)].copy() for group in groups])


def _equal_columns(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The columns of `values` that equal one of `others`."""
    wanted = {column.tobytes() for column in others.astype(np.float32).T}
    return np.array([column.tobytes() in wanted for column in values.T])


def _label_columns(values: np.ndarray, targets: Targets, sample: np.ndarray) -> np.ndarray:
    labels = targets.values[sample]
    # A column that differs from the rest at one or two vertices may do so by chance.
    varied = np.minimum((values > values.min(axis=0)).sum(axis=0), (values < values.max(axis=0)).sum(axis=0)) > 2
    if labels.ndim == 2:
        return varied & _equal_columns(values, labels)
    _, first, classes = np.unique(labels, return_index=True, return_inverse=True)
    return varied & (values == values[first][classes]).all(axis=0)
