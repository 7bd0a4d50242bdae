"""Layouts: which indices along one dimension a rank holds. A layout changes only cost, never meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dgcn.comm import gather_json
from dgcn.kernels.noise import mix_key
from dgcn.partition.orders import even_bounds
from dgcn.sharded.family import Family
from dgcn.summa import Directory, Route, route_to_even


class Choice(NamedTuple):
    """Some rows of a layout, each left on the rank that holds it."""

    rows: Rows
    positions: Tensor
    """Where each lies among this rank's rows of the layout that they were chosen from."""


class Lookup(NamedTuple):
    """How a rank reaches any rows of a layout: `route.gather(x)[places]`. Each travels to it once."""

    route: Route
    places: Tensor


class Rows:
    """`count` of the indices below `size`. Each is on exactly one rank.

    Args:
        ids: computes this rank's indices, in the order of its rows. It may be collective, and many are never needed.
        keys: computes a label for each row that is the same on every grid, without communication.
        parents: the layouts that it was derived from.
    """

    def __init__(
        self,
        family: Family,
        size: int,
        count: int,
        ids: Callable[[], Tensor],
        keys: Callable[[], Tensor] | None = None,
        parents: Sequence[Rows] = (),
    ) -> None:
        self.family, self.size, self.count, self.parents = family, size, count, tuple(parents)
        self._ids, self._keys = ids, keys
        self.tiling: tuple[Rows, int, int] | None = None
        """If it is another layout with dimensions merged in: that one, and the lengths before and after it."""
        self.is_joined = False
        """Whether it is its parents end to end."""

    @classmethod
    def of(cls, family: Family, size: int, ids: Tensor) -> Rows:
        return cls(family, size, len(ids), lambda: ids)

    @cached_property
    def ids(self) -> Tensor:
        with torch.inference_mode(False):
            return self._ids()

    @cached_property
    def keys(self) -> Tensor:
        """Random draws are keyed by these."""
        with torch.inference_mode(False):
            return self.ids if self._keys is None else self._keys()

    def relative(self, size: int) -> Rows | None:
        """The nearest layout of this size among itself, its ancestors and the vertices."""
        layouts = [self]
        for rows in layouts:
            if rows.size == size:
                return rows
            layouts += [parent for parent in rows.parents if parent not in layouts]
        return self.family.homes.get(size)

    def select(self, mask: Tensor) -> Choice:
        """The rows where this rank's `mask` is true, numbered in order. Collective."""
        mask = mask.to(self.family.world.device)

        def make() -> Choice:
            positions = mask.nonzero().view(-1)
            size = sum(self.family.meet(len(positions))[0])
            if size == self.size:
                return Choice(self, positions)
            return Choice(self._subset(size, positions, lambda: self._numbered(self.ids[positions])), positions)

        return self.family.agreed_plan(("select", self), self.size, make, mask)

    def span(self, chosen: range) -> Choice:
        """The rows of a slice."""

        def make() -> Choice:
            shifted = self.ids - chosen.start
            inside = (shifted >= 0) & (self.ids < chosen.stop) & (shifted % chosen.step == 0)
            positions = inside.nonzero().view(-1)
            ids = shifted[positions] // chosen.step
            return Choice(self._subset(len(chosen), positions, lambda: ids), positions)

        return self.family.plan(("span", self, chosen), len(chosen), make)

    def pick(self, index: Tensor, *, wraps: bool) -> Choice:
        """A row for each element of a vector that all ranks have. With `wraps`, negative ones count from the end."""
        index = index.to(self.family.world.device, torch.int64)

        def make() -> Choice:
            refuse_stray(stray_index(index, self.size, wraps), self.size)
            wanted = index % max(1, self.size)
            ascending, order = self._sorted
            at = torch.searchsorted(ascending, wanted).clamp_(max=self.count - 1)
            ids = (ascending[at] == wanted).nonzero().view(-1) if self.count else wanted[:0]
            return Choice(Rows(self.family, len(index), len(ids), lambda: ids, parents=[self]), order[at[ids]])

        return self.family.plan(("pick", self, wraps), len(index), make, index)

    def lookup(self, index: Tensor, length: int, *, wraps: bool) -> Lookup:
        """The way to the rows that this rank's `index` names, of which all ranks together name `length`. Collective.

        The ends of a block's edges lie in its grid row and column, so their rows travel only along those.
        """
        index = index.to(self.family.world.device)

        def make() -> Lookup:
            stray = stray_index(index, self.size, wraps)
            found, values = self.family.meet(stray is not None, stray or 0)
            refuse_stray(values[found.index(1)] if any(found) else None, self.size)
            return self._lookup(index.long() % max(1, self.size) if wraps else index.long())

        return self.family.agreed_plan(("lookup", self, length, wraps), length, make, index)

    def lookup_for(self, other: Rows) -> Lookup:
        """The way to the rows that this rank holds in another layout of the same size. Collective."""
        ids = other.ids
        self.family.meet()
        return self.family.plan(("move", self, other), self.size, lambda: self._lookup(ids))

    def tiled(self, outer: int, inner: int) -> Rows:
        """The layout after merging `outer` elements before this dimension, and `inner` after it, into it."""
        if outer == inner == 1:
            return self

        def spread(values: Tensor, row_step: int, outer_step: int) -> Tensor:
            before, after = (torch.arange(length, device=values.device) for length in (outer, inner))
            return ((before[:, None, None] * outer_step + values[:, None] * row_step) * inner + after).view(-1)

        def make() -> Rows:
            sizes = self.size * outer * inner, self.count * outer * inner
            rows = Rows(
                self.family, *sizes, lambda: spread(self.ids, 1, self.size), lambda: spread(self.keys, outer, 1), [self]
            )
            rows.tiling = self, outer, inner
            return rows

        return self.family.plan(("tiled", self, outer, inner), self.size, make)

    def _subset(self, size: int, positions: Tensor, ids: Callable[[], Tensor]) -> Rows:
        return Rows(self.family, size, len(positions), ids, lambda: self.keys[positions], [self])

    def _numbered(self, ids: Tensor) -> Tensor:
        """Each id's place among those of all ranks."""
        self.family.meet()
        route = route_to_even(ids, self.size, self.family.world, self.family.wire)
        present = route.reduce(torch.ones_like(ids), "sum")
        before = sum(gather_json(self.family.world, int(present.sum()))[: self.family.world.rank])
        return route.gather(present.cumsum(0) + (before - 1))

    def _lookup(self, index: Tensor) -> Lookup:
        if index.numel() * 8 < self.size:
            needed, repeats = index.unique(return_inverse=True)
        else:  # Marking is many times quicker than sorting.
            used = index.new_zeros(self.size, dtype=torch.bool).index_fill_(0, index.flatten(), True)
            needed, repeats = used.nonzero().view(-1), used.cumsum(0).sub_(1)[index]
        route = self._directory.route(needed)
        assert route.index is not None
        return Lookup(replace(route, index=None), route.index[repeats])

    @cached_property
    def _directory(self) -> Directory:
        return Directory(self.ids, self.size, self.family.world, self.family.wire)

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self.ids.sort()


def rows_for(family: Family, size: int) -> Rows:
    """A layout for a tensor that has none: that of the vertices if it is as long, and otherwise even spans."""

    def make() -> Rows:
        start, stop = even_bounds(size, family.world.size)[family.world.rank :][:2]
        return Rows(family, size, stop - start, lambda: torch.arange(start, stop, device=family.world.device))

    return family.homes.get(size) or family.plan(("even", size), size, make)


def joined(parts: Sequence[Rows]) -> Rows:
    """The layout of a concatenation, in which no row moves."""
    family, starts = parts[0].family, list(accumulate((rows.size for rows in parts), initial=0))

    def ids() -> Tensor:
        return torch.cat([rows.ids + start for rows, start in zip(parts, starts, strict=False)])

    def keys() -> Tensor:
        return torch.cat([rows.keys + (mix_key(start) >> 2) for rows, start in zip(parts, starts, strict=False)])

    def make() -> Rows:
        rows = Rows(family, starts[-1], sum(rows.count for rows in parts), ids, keys, parts)
        rows.is_joined = True
        return rows

    return parts[0] if len(parts) == 1 else family.plan(("joined", *parts), starts[-1], make)


def stray_index(index: Tensor, size: int, wraps: bool) -> int | None:
    extremes = map(int, index.aminmax()) if index.numel() else ()
    return next((value for value in extremes if not -size * wraps <= value < size), None)


def refuse_stray(stray: int | None, size: int) -> None:
    if stray is not None:
        raise IndexError(f"index {stray} is out of bounds for a dimension with size {size}")
