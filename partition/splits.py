"""Which vertices train, validate and test."""

from __future__ import annotations

import numpy as np

from dgcn.errors import UsageError
from dgcn.partition.hashing import keyed_words, random_words, unit_interval
from dgcn.partition.ids import VertexIds
from dgcn.partition.labels import ROLE_NAMES, Targets
from dgcn.partition.raw import Context
from dgcn.partition.source import TEST, TRAIN, VALIDATION


def given_splits(splits: np.ndarray, targets: Targets, context: Context) -> np.ndarray:
    known = targets.known
    if targets.task != "unlabelled" and (dropped := int(np.count_nonzero(splits.any(axis=1) & ~known))):
        context.note(f"{dropped:,} vertices without a label were dropped from the splits")
    splits = np.ascontiguousarray(splits * known[:, None], np.uint8)
    trains = (splits == TRAIN).any(axis=0)
    if context.schema is None and targets.task != "unlabelled" and not trains.all():
        raise UsageError(f"split {np.argmin(trains)} has no labelled training vertex; check --splits and --labels")
    return splits


def drawn_split(ids: VertexIds, targets: Targets, context: Context) -> np.ndarray:
    """A vertex's role follows from its id and the seed alone, so no change to the graph gives it another.

    That rules out stratifying: a class's exact shares would depend on who else is in it.
    """
    request, vertices = context.request, np.flatnonzero(targets.known)
    roles = np.zeros((len(ids), 1), np.uint8)
    if not len(vertices):
        return roles
    if request.legacy:
        places = _format_1_places(vertices, targets, request.data_seed)
    else:
        places = unit_interval(keyed_words(ids.keys(vertices), request.data_seed, "splits"))
    drawn = np.array([TRAIN, VALIDATION, TEST, 0], np.uint8)[np.searchsorted(np.cumsum(request.fractions), places)]
    roles[vertices, 0] = drawn
    counts = ", ".join(f"{np.count_nonzero(drawn == role):,} {name}" for role, name in ROLE_NAMES.items())
    context.used |= {"data_seed", "split_fractions"}
    context.note(f"drew splits with seed {request.data_seed}: {counts}")
    return roles


def _format_1_places(vertices: np.ndarray, targets: Targets, seed: int) -> np.ndarray:
    """Each vertex's place in its class, from 0 to 1, once the rows are shuffled."""
    strata = targets.values[vertices] if targets.task == "multiclass" else np.zeros(len(vertices), np.int64)
    order = np.lexsort((random_words(0, len(targets.values), seed, "splits")[vertices], strata))
    sizes, strata = np.bincount(strata), strata[order]
    ranks = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[strata]
    places = np.empty(len(order))
    places[order] = np.where(ranks == 0, 0, (ranks + 0.5) / sizes[strata])
    return places
