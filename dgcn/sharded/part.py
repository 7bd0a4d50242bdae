"""A rank's part of a tensor, and the ways from one layout to another. Autograd sees none of this."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dgcn.comm import Kind, bytes_of
from dgcn.sharded.family import Family
from dgcn.sharded.rows import Lookup, Rows


class Part(NamedTuple):
    """The elements at `rows` along `dim`. Without `rows` it is the whole tensor, or with `is_share` a term of it."""

    local: Tensor
    rows: Rows | None = None
    dim: int = 0
    is_share: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.local.shape if self.rows is None else resized(self.local.shape, self.dim, self.rows.size)

    def is_along(self, dim: int) -> bool:
        return self.rows is not None and self.dim == dim

    def whole(self, *, asked: bool = False) -> Tensor:
        """The whole tensor on every rank. Unless it was `asked` for, that costs a warning, or is refused."""
        if self.rows is None:
            return self.local
        family = self.rows.family
        if not asked:
            family.allow_assembly(self.shape, self.local.dtype)
        ids = self.rows.ids
        family.meet()
        whole = self.local.new_zeros(self.shape, device=ids.device)
        whole.index_copy_(self.dim, ids, self.local.to(ids.device))
        family.world.all_reduce(bytes_of(whole), kind="activations").wait()  # sums of bytes suit every type
        return whole.to(self.local.device)

    def at(self, rows: Rows, dim: int) -> Tensor:
        """This rank's elements under another layout. A dimension that will be broadcast stays as it is."""
        if self.rows is rows and self.dim == dim:
            return self.local
        if dim < 0 or self.shape[dim] != rows.size:
            if dim >= 0 and self.shape[dim] != 1:
                raise RuntimeError(
                    f"a tensor of shape {list(self.shape)} must have size {rows.size} at dimension {dim}"
                )
            return self.whole()
        if self.rows is not None and self.dim == dim:
            lookup = self.rows.lookup_for(rows)
            return gathered(self.local, dim, lookup).index_select(dim, lookup.places.to(self.local.device))
        whole = self.whole()
        if _is_uniform(whole, dim, rows):
            return whole.narrow(dim, 0, 1).expand(resized(whole.shape, dim, rows.count))
        return whole.index_select(dim, rows.ids.to(whole.device))


def resized(shape: torch.Size | list[int], dim: int, length: int) -> torch.Size:
    return torch.Size([*shape[:dim], length, *shape[dim + 1 :]])


def gathered(local: Tensor, dim: int, lookup: Lookup) -> Tensor:
    """The rows that a look-up brings to this rank, each once."""
    rows = lookup.route.gather(local.movedim(dim, 0).to(lookup.places.device))
    return rows.to(local.device).movedim(0, dim)


def summed(family: Family, term: Tensor, kind: Kind = "activations") -> Tensor:
    """The sum of the ranks' terms, with the same bits on all."""
    family.meet()
    wide = torch.int64 if term.dtype in (torch.bool, torch.int16) else term.dtype
    total = term.to(family.world.device, wide, copy=True).contiguous()
    family.world.all_reduce(torch.view_as_real(total) if total.is_complex() else total, kind=kind).wait()
    return total.to(term)


def contracted(family: Family, term: Tensor) -> Part:
    """A sum over the sharded dimension. Backward leaves it as shares, so that a reducer can send a parameter's."""
    if in_backward() and term.dim() and family.world.size > 1:
        return Part(term, is_share=True)
    return Part(summed(family, term))


def in_backward() -> bool:
    """Checkpoints and second derivatives record a graph inside backward, and count as forward."""
    return torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()


def _is_uniform(whole: Tensor, dim: int, rows: Rows) -> bool:
    """PyG gives edges weights of `torch.ones`. Seeing that saves numbering them, which would send an id for each."""
    if not whole.numel():
        return False
    if whole.stride(dim) == 0:
        return True
    return "ids" not in vars(rows) and whole.dim() == 1 and bool(whole[0]) and torch.equal(whole[1:], whole[:-1])
