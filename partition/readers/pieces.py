"""Edges, features, labels and splits out of arrays whose rows are the vertices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from dgcn.errors import DataError
from dgcn.partition.entries import Entries
from dgcn.partition.ids import VertexIds
from dgcn.partition.label_bits import LabelBits
from dgcn.partition.labels import ROLE_NAMES
from dgcn.partition.missing_labels import missing_numbers, missing_words
from dgcn.partition.raw import Context, FeatureBlocks, Features, Labels
from dgcn.partition.readers.arrays import Array
from dgcn.partition.source import Task

EdgeBlocks = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """Signed integers, from any type that holds them exactly."""
    if values.dtype.kind == "i":
        return values
    if values.dtype.kind == "f":
        exact = (values == np.floor(values)) & (np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1))
    elif values.dtype.kind == "u":
        exact = values.astype(np.uint64) < 2**63
    else:
        raise DataError(f"{name} must hold whole numbers, not {values.dtype}")
    if not exact.all():
        raise DataError(f"{name} holds the id {values[~exact][0]}, which is not an exact integer; save ids as int64")
    return values.astype(np.int64)


def vertex_numbers(values: np.ndarray, count: int, name: str) -> np.ndarray:
    values = whole_numbers(values, name)
    for extreme in (int(values.min()), int(values.max())) if values.size else ():
        if not 0 <= extreme < count:
            raise DataError(f"{name} names vertex {extreme}, but the vertices are 0 to {count - 1}")
    return values


def checked_entries(blocks: EdgeBlocks, count: int, name: str) -> Iterator[Entries]:
    for sources, targets, weights in blocks:
        with np.errstate(over="ignore"):
            entries = Entries.of(vertex_numbers(sources, count, name), vertex_numbers(targets, count, name), weights)
        yield entries


def edge_axis(array: Array) -> int:
    """0 for 2×E, which wins a tie, and 1 for E×2."""
    if len(array.shape) != 2 or 2 not in array.shape:
        raise DataError(f"{array.name} has the shape {array.shape}, but edges are 2×E or E×2")
    return array.shape.index(2)


def edge_blocks(array: Array, weights: Array | None, step: int) -> EdgeBlocks:
    axis = edge_axis(array)
    count = array.shape[1 - axis]
    if weights is not None and weights.require_numbers().shape not in ((count,), (count, 1)):
        raise DataError(f"{weights.name} has the shape {weights.shape}, but there are {count:,} edges")
    values = None if weights is None else weights.blocks(step)
    for sources, targets in zip(array.line_blocks(axis, 0, step), array.line_blocks(axis, 1, step), strict=True):
        yield sources, targets, None if values is None else next(values).reshape(-1)


def require_rows(name: str, rows: int, count: int) -> None:
    if rows != count:
        raise DataError(f"{name} has {rows:,} rows, but the graph has {count:,} vertices")


def array_features(array: Array, count: int, context: Context) -> Features:
    if len(array.require_numbers().shape) > 2:
        raise DataError(f"{array.name} has the shape {array.shape}, but features are vertices × width")
    if array.shape[0] != count and array.shape[1:] == (count,):
        raise DataError(f"{array.name} has the shape {array.shape}, with a column for each vertex; transpose it")
    require_rows(array.name, array.shape[0], count)
    width = array.shape[1] if len(array.shape) == 2 else 1
    return Features(array.name, width, lambda: numbered_blocks(array.blocks(context.workspace.block_rows(width))))


def numbered_blocks(blocks: Iterable[np.ndarray]) -> FeatureBlocks:
    start = 0
    for block in blocks:
        with np.errstate(over="ignore"):
            rows = np.ascontiguousarray(block, np.float32).reshape(len(block), -1)
        yield np.arange(start, start + len(block)), rows
        start += len(block)


def array_labels(array: Array, count: int, context: Context, standard: bool = False) -> Labels:
    """In a `standard` layout whole numbers are classes, however many; in a loose file that is a guess."""
    if array.dtype.kind in "biuf" and len(array.shape) == 2 and array.shape[0] == count and array.shape[1] > 1:
        blocks = array.blocks(context.workspace.block_rows(2 * array.shape[1]))
        if (bits := LabelBits.of(blocks, count, array.shape[1])) is not None:
            return Labels(array.name, bits, task="multilabel" if standard else None)
    values = array.read()
    if values.dtype.kind in "US" and values.shape[1:] in ((), (1,)) and values.ndim:
        require_rows(array.name, len(values), count)
        words, codes = np.unique(values.reshape(-1).astype(str), return_inverse=True)
        return coded_labels(array.name, words.tolist(), codes, context)
    if len(array.require_numbers().shape) > 2:
        raise DataError(f"{array.name} has the shape {array.shape}, but labels are a vector or a matrix")
    require_rows(array.name, len(values), count)
    values = values.astype(np.int64) if values.dtype.kind in "bu" else values
    task: Task | None = None
    if standard:
        known = values[np.isfinite(values) & ~missing_numbers(values, context)]
        if values.size == count:
            task = "regression" if np.any(known % 1) else "multiclass"
        else:
            task = "multilabel" if np.isin(known, (-1, 0, 1)).all() else "regression"
    return Labels(array.name, values, task=task)


def coded_labels(name: str, words: list[str], codes: np.ndarray, context: Context, *, typed: bool = False) -> Labels:
    """Classes in the order of their names. A code of −1 is missing."""
    missing = missing_words(words, context, typed=typed)
    names = sorted({word for word, is_missing in zip(words, missing, strict=True) if not is_missing})
    numbers = {word: number for number, word in enumerate(names)}
    return Labels(name, np.array([*(numbers.get(word, -1) for word in words), -1], np.int64)[codes], names)


def splits_from_sets(sets: dict[int, np.ndarray], ids: VertexIds, name: str) -> np.ndarray:
    """Each role's vertices are a mask, one mask per split, or a list of positions."""
    masks = {role: _as_masks(values, len(ids), f"{name} ({ROLE_NAMES[role]})") for role, values in sets.items()}
    widths = {mask.shape[1] for mask in masks.values()}
    if len(widths - {1}) > 1:
        raise DataError(f"{name}: the masks hold different numbers of splits, {sorted(widths)}")
    roles = np.zeros((len(ids), max(widths)), np.uint8)
    for role, mask in masks.items():
        if (both := mask & (roles != 0)).any():
            vertex, split = np.argwhere(both)[0]
            raise DataError(
                f"{name}: the splits overlap: vertex {ids.spell(vertex)} is in both {ROLE_NAMES[roles[vertex, split]]}"
                f" and {ROLE_NAMES[role]}; correct them, or draw new ones with --split-fractions"
            )
        roles[np.broadcast_to(mask, roles.shape)] = role
    return roles


def is_mask(values: np.ndarray) -> bool:
    """A list of more than two vertices has more in it than 0 and 1."""
    return values.ndim > 0 and (values.dtype == bool or (values.size > 2 and bool(np.isin(values, (0, 1)).all())))


def _as_masks(values: np.ndarray, count: int, name: str) -> np.ndarray:
    if is_mask(values):
        if values.ndim not in (1, 2) or count not in values.shape:
            raise DataError(f"{name} has the shape {values.shape}, but the graph has {count:,} vertices")
        return (values if len(values) == count else values.T).reshape(count, -1) != 0
    if values.ndim > 1 and values.size != max(values.shape):
        raise DataError(f"{name} has the shape {values.shape}: neither a list of vertices nor masks of {count:,}")
    mask = np.zeros((count, 1), bool)
    mask[vertex_numbers(values.reshape(-1), count, name)] = True
    if values.size == count > 2 * mask.sum():
        raise DataError(f"{name} has a value for each vertex, as a mask does, but not only 0 and 1")
    return mask


def require_plain_codes(codes: np.ndarray, name: str) -> None:
    """People also count train, validation and test from 0."""
    if codes.min() == 0 and codes.max() < 3:
        raise DataError(
            f"{name}: 0 may mean train or no split; write train, val and test, or number them 1, 2 and 3 and use all"
        )


def splits_from_codes(array: Array, count: int) -> np.ndarray:
    codes = array.require_numbers().read()
    require_rows(array.name, len(codes), count)
    if codes.ndim > 2 or not np.isin(codes, (0, 1, 2, 3)).all():
        raise DataError(f"{array.name} must hold 1 (train), 2 (validation), 3 (test) or 0 (none) for each vertex")
    return codes.astype(np.uint8).reshape(count, -1)
