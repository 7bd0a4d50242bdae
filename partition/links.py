"""Holding edges out of a graph, with negatives to tell them from. They leave before anything is counted or ordered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dgcn.errors import DataError, UsageError
from dgcn.partition.entries import Entries
from dgcn.partition.hashing import among, distinct, keyed_words, mix, random_words, unit_interval
from dgcn.partition.merge import MergedEdges
from dgcn.partition.raw import Context, Edges, HeldOut, RawGraph
from dgcn.partition.request import USUAL_LINK_FRACTIONS
from dgcn.partition.source import HELD_OUT_SPLITS

Roles = Callable[[Entries], np.ndarray]
"""For each edge: 0 if it trains, and otherwise the number of its split, from 1."""

_MOST_DRAWS = 1 << 20
"""Beyond twice the negatives wanted, which only a nearly complete graph needs."""


def undirected(keys: np.ndarray) -> np.ndarray:
    """The same key for both directions of an edge: that of the one from the lower position."""
    return np.maximum(keys, Entries(keys).transposed().keys)


def split_by_time(pieces: Iterable[tuple[np.ndarray, np.ndarray | None]], context: Context) -> HeldOut:
    """From the edges' keys and times. A repeated edge goes by its first time, and equal times stay together."""
    listed = []
    for keys, times in pieces:
        if times is None:
            raise UsageError("--time-column must name a column in every one of the --edges")
        listed.append((undirected(keys[kept := _are_links(keys)]), times[kept]))
    if not sum(len(keys) for keys, _ in listed):
        return {}
    keys, times = map(np.concatenate, zip(*listed, strict=True))
    del listed
    order = np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    keys, times = keys[starts], np.minimum.reduceat(times[order], starts)
    last_times = np.quantile(times, np.minimum(_boundaries(context), 1), method="inverted_cdf")
    roles = np.searchsorted(last_times, times)
    context.note("the earliest edges train, and the latest test")
    return {f"{split}_edges": keys[roles == role] for role, split in enumerate(HELD_OUT_SPLITS, 1)}


class LinkSplit:
    """Reading `training` to its end collects the held-out edges, and `finish` then completes them."""

    def __init__(self, graph: RawGraph, context: Context) -> None:
        self._edges, self._ids, self._context, self._given = graph.edges, graph.ids, context, graph.held_out
        self.found: list[list[np.ndarray]] = [[np.empty(0, np.uint64)] for _ in HELD_OUT_SPLITS]
        """The keys of each split's edges."""
        self._is_stored = graph.settled is not None and graph.settled["task"] == "link"
        request = context.request
        self.drawn: dict[str, Any] = {"data_seed": request.data_seed, "random_labels": None, "split_fractions": None}
        """The flags that say what was drawn."""
        if graph.settled is not None and self._is_stored:
            self.drawn = {name: graph.settled[name] for name in self.drawn}
        elif self._given is None:
            self.drawn["split_fractions"] = request.split_fractions or USUAL_LINK_FRACTIONS
        if not self._is_stored:
            context.used.update(["data_seed"] + ["split_fractions"] * (not request.splits))

    @property
    def training(self) -> Edges:
        return replace(self._edges, chunks=self._training_chunks)

    def finish(self, merged: MergedEdges) -> HeldOut:
        """Each split's edges, once each, and its negatives."""
        given, context, held = self._given or {}, self._context, {}
        if not len(merged.matrix.columns):
            raise DataError(f"{self._edges.name} leaves no edges between different vertices to train on")
        for split, found in zip(HELD_OUT_SPLITS, self.found, strict=True):
            if not context.request.time_column:  # whose keys have lost their direction
                found = [given.get(f"{split}_edges", np.concatenate(found))]
            keys = np.concatenate(found)
            keys = keys[_are_links(keys)]
            held[f"{split}_edges"] = distinct(keys if merged.directed else undirected(keys))
        every_edge = distinct(undirected(np.concatenate(list(held.values()))))
        for split in HELD_OUT_SPLITS:
            name, count = f"{split}_negatives", len(held[f"{split}_edges"])
            if name not in given:
                held[name] = self._draw_negatives(count, name, merged, every_edge)
            elif not self._is_stored and (wrong := _are_edges(given[name], merged, every_edge, context)).any():
                example = self._name(given[name][np.argmax(wrong)])
                raise DataError(
                    f"{wrong.sum():,} of the {split} negatives are edges, in one direction or the other, such"
                    f" as {example}; remove them"
                )
            else:
                held[name] = given[name]
            if not count and not self._is_stored and context.request.fractions[1 + HELD_OUT_SPLITS.index(split)]:
                context.warn(f"no edges are held out as the {split} set; check --splits or --split-fractions")
        counts = " and ".join(f"{len(held[f'{split}_edges']):,} {split}" for split in HELD_OUT_SPLITS)
        context.note(f"{counts} edges are held out, and carry no messages")
        return held

    def _training_chunks(self) -> Iterator[Entries]:
        roles_of = self._drawn_roles() if self._given is None else self._given_roles(self._given)
        for chunk in self._edges.chunks():
            roles = roles_of(chunk) * _are_links(chunk.keys)
            for role, found in enumerate(self.found, 1):
                found.append(chunk.keys[roles == role])
            yield chunk.select(roles == 0)
        self.found = [[np.concatenate(found)] for found in self.found]

    def _drawn_roles(self) -> Roles:
        """An edge's role follows from its two ids and the seed alone, so no change to the graph gives it another."""
        context, boundaries = self._context, _boundaries(self._context)
        words = keyed_words(self._ids.keys(np.arange(len(self._ids))), context.request.data_seed, "links")

        def roles(chunk: Entries) -> np.ndarray:
            places = unit_interval(mix(words[chunk.sources] + words[chunk.destinations]))
            return (places >= boundaries[0]).astype(np.int8) + (places >= boundaries[1])

        return roles

    def _given_roles(self, given: HeldOut) -> Roles:
        val, test = (distinct(undirected(given.get(f"{split}_edges", self.found[0][0]))) for split in HELD_OUT_SPLITS)
        if (both := among(val, test)).any():
            raise DataError(
                f"the splits overlap: {self._name(val[np.argmax(both)])} is among the val and the test edges"
            )

        def roles(chunk: Entries) -> np.ndarray:
            keys = undirected(chunk.keys)
            return among(keys, val) + 2 * among(keys, test)

        return roles

    def _draw_negatives(self, count: int, purpose: str, merged: MergedEdges, held_edges: np.ndarray) -> np.ndarray:
        """Pairs that are no edge in either direction, uniformly, as PyG's `RandomLinkSplit` draws them."""
        size, first, context = len(self._ids), self._ids.num_sources, self._context
        found, drawn = np.empty(0, np.uint64), 0
        while len(found) < count and drawn < 2 * count + _MOST_DRAWS:
            more = max(count * 5 // 4 + 16, 3 * drawn)
            words = random_words(drawn, drawn + more, context.request.data_seed, purpose)
            sources = (unit_interval(words) * (first or size)).astype(np.int32)
            targets = (unit_interval(mix(words)) * (size - first)).astype(np.int32) + first
            keys = Entries.of(sources, targets).keys[sources != targets]
            found, drawn = np.append(found, keys[~_are_edges(keys, merged, held_edges, context)]), drawn + more
        if count and not len(found):
            raise DataError(f"all vertices of {self._edges.name} are joined already, so no link is left to predict")
        return found[:count]

    def _name(self, key: np.uint64) -> str:
        pair = Entries(np.array([key]))
        return f"the pair of {self._ids.spell(pair.sources[0])} and {self._ids.spell(pair.destinations[0])}"


def _boundaries(context: Context) -> np.ndarray:
    """The shares of the edges at which training ends, and validation."""
    train, validation, test = context.request.fractions
    if train + validation + test < 1 - 1e-9:
        raise UsageError("for --task link, the --split-fractions add up to 1, since every edge has a role")
    return np.array([train, train + validation if test else 1.0])


def _are_links(keys: np.ndarray) -> np.ndarray:
    """Loops are none. They always stay in the graph."""
    return Entries(keys).sources != Entries(keys).destinations


def _are_edges(keys: np.ndarray, merged: MergedEdges, held_edges: np.ndarray, context: Context) -> np.ndarray:
    """Whether each pair is an edge in either direction, of the graph or held out. It reads the matrix once."""
    sought = distinct(np.concatenate([keys, Entries(keys).transposed().keys]))
    found = [held_edges]
    for chunk in merged.matrix.chunks(context.workspace.chunk_entries):
        if len(chunk.keys):
            near = sought[np.searchsorted(sought, chunk.keys[0]) : np.searchsorted(sought, chunk.keys[-1], "right")]
            found.append(undirected(near[among(near, chunk.keys)]))
    return among(undirected(keys), distinct(np.concatenate(found)))
