"""The contents of a sharded tensor, and how its views and NumPy's arrays stay in step with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from dgcn.comm import bytes_of
from dgcn.sharded.family import Family
from dgcn.sharded.part import Part, summed


class View(NamedTuple):
    part: Part
    store: Callable[[Part, Tensor], object] | None = None
    """Writes the view's local elements into its parent's part. None means that they are the same memory."""


class Cell:
    """The contents of a tensor that is no view. `part` may be a function, which is called at first use.

    Attributes:
        history: a hash of the operations that made it, which is the same on ranks that ran the same lines.
        version: counts the writes to it and to its views.
    """

    def __init__(self, family: Family, part: Part | Callable[[], Part], shape: torch.Size, history: int) -> None:
        self.family, self.shape, self.history = family, shape, history
        self.version = 0
        self.is_copy = False
        self._part = part
        self._mirror: _Mirror | None = None
        self._was_exported = False

    @property
    def root(self) -> Cell:
        return self

    @cached_property
    def meta(self) -> Tensor:
        """The shape and strides that the tensor would have in one process."""
        return torch.empty(self.shape, device="meta")

    @property
    def share(self) -> Tensor | None:
        """This rank's term, while the tensor is a sum over ranks that has not been taken."""
        return self._part.local if isinstance(self._part, Part) and self._part.is_share else None

    def read(self) -> Part:
        if not isinstance(self._part, Part):
            operation = self.family.operation
            with torch.inference_mode(False):
                self._part = self._part()
            self.family.operation = operation
        if self._part.is_share:
            self._part = Part(summed(self.family, self._part.local, "gradients"))
        self.follow_mirror()
        return self._part

    def written(self) -> None:
        """Call it after changing the part in place."""
        assert isinstance(self._part, Part)
        self._changed(hash((self.history, self.family.operation[1])))
        if self._was_exported:  # Only some ranks may still hold the array, so all must go on offering their rows.
            whole = self._part.whole(asked=True)
            if self._mirror is not None:
                self._mirror.update(whole)

    def exported(self) -> Tensor:
        """The whole tensor, in memory that later writes on either side carry over to the other, as NumPy expects."""
        whole = self.read().whole()
        self._was_exported = True
        shared = None if self._mirror is None else self._mirror.shared()
        if shared is None:
            self._mirror = _Mirror(whole)
            shared = self._mirror.lend()
        return shared

    def follow_mirror(self) -> None:
        """Take over what has been written into an exported array."""
        mirror, part = self._mirror, self._part
        if mirror is None or not isinstance(part, Part):
            return
        if mirror.shared() is None:
            self._mirror = None
        if mirror.has_changed():
            whole = Part(mirror.whole)
            part.local.data.copy_(whole.local if part.rows is None else whole.at(part.rows, part.dim))
            self._changed(hash((self.history, mirror.digest)))

    def _changed(self, history: int) -> None:
        assert isinstance(self._part, Part)
        self.version, self.history = self.version + 1, history
        # Fused layers save and cache by the version of the local tensor, which writes below autograd leave alone.
        torch.autograd.graph.increment_version(self._part.local)


class ViewCell(Cell):
    """The contents of a view. Where the rows of a view cannot be the parent's memory, they are a copy of it."""

    def __init__(self, parent: Cell, derive: Callable[[Part], View], meta: Tensor, history: int, view: View) -> None:
        super().__init__(parent.family, view.part, meta.shape, history)
        self.meta, self.version = meta, parent.root.version
        self.is_copy = parent.is_copy or view.store is not None
        self._parent, self._derive, self._view = parent, derive, view

    @property
    def root(self) -> Cell:
        return self._parent.root

    def read(self) -> Part:
        root = self.root
        root.follow_mirror()
        if self.is_copy and self.version != root.version:
            self._view, self.version = self._derive(self._parent.read()), root.version
        return self._view.part

    def written(self) -> None:
        if self._view.store is not None:
            self._view.store(self._parent.read(), self._view.part.local)
        self._parent.written()


class _Mirror:
    """A whole tensor whose memory is lent to NumPy, for as long as any array on it lives."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole.clone(memory_format=torch.contiguous_format)
        self.digest = self._digest()
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    def lend(self) -> Tensor:
        array = self.whole.numpy().view()
        self._lent = weakref.ref(array)
        return torch.from_numpy(array)

    def shared(self) -> Tensor | None:
        array = self._lent()
        return None if array is None else torch.from_numpy(array)

    def has_changed(self) -> bool:
        before, self.digest = self.digest, self._digest()
        return before != self.digest

    def update(self, whole: Tensor) -> None:
        self.whole.copy_(whole)
        self.digest = self._digest()

    def _digest(self) -> int:
        return xxh3_64_intdigest(bytes_of(self.whole).numpy().data)
