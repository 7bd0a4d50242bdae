"""A tensor with the whole graph's shape and order, and the ways out of it that torch's dispatcher does not see."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from dgcn._util.caller import users_line
from dgcn.comm.sharded import Spread
from dgcn.errors import UsageError
from dgcn.sharded.cell import Cell, ViewCell
from dgcn.sharded.family import Family
from dgcn.sharded.part import Part


class Sharded(Spread):
    """Holds no memory of its own: `cell` has this rank's part. `dispatch.py` derives the class that computes."""

    cell: Cell

    @property
    def history(self) -> int:
        return hash((self.cell.history, self.cell.root.history))

    def begin(self, name: str) -> Family:
        """Name the operation that follows, for meetings and messages."""
        self.cell.family.operation = name, self.history
        return self.cell.family

    def as_share(self, ranks: int) -> Tensor:
        share = self.cell.share
        return self.as_plain() / ranks if share is None else share

    def as_plain(self) -> Tensor:
        self.begin("the gradient of a plain tensor")
        return self.cell.read().whole(asked=True)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        self.begin("numpy")
        if force or (self.requires_grad and torch.is_grad_enabled()) or self.device.type != "cpu":
            if not force:  # for torch's own error
                torch.empty(0, dtype=self.dtype, device=self.device, requires_grad=self.requires_grad).numpy()
            return self.detach().cpu().numpy()
        meta = self.cell.meta
        return self.cell.root.exported().as_strided(meta.shape, meta.stride(), meta.storage_offset()).numpy()

    def tolist(self) -> Any:
        return self._assembled("tolist").tolist()

    def data_ptr(self) -> NoReturn:
        raise UsageError(f"a sharded tensor has no memory to point to, at {users_line()}; use graph.gather first")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.data_ptr()

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Sharded):
            part, family = self.cell.read(), self.begin("data")
            if part.rows is not None and value.shape == self.shape:
                value = wrap(family, part._replace(local=Part(value.detach()).at(part.rows, part.dim)))
            else:
                value = wrap(family, Part(value.detach()))
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.cell = value.cell

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        text = repr(self._assembled("printing"))
        suffix = f", grad_fn=<{self.grad_fn.name()}>" if self.grad_fn else ", requires_grad=True" * self.requires_grad
        return f"{text[:-1]}{suffix})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.dim() == 0 else object.__format__(self, specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold the whole tensor, and open without dgcn."""
        whole = self._assembled("saving").clone()
        plain = nn.Parameter(whole, self.requires_grad) if isinstance(self, nn.Parameter) else whole
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only tensors that are leaves of autograd's graph support deepcopy")
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(twin, self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def _assembled(self, name: str) -> Tensor:
        self.begin(name)
        return self.cell.read().whole().detach()


@torch.library.impl("aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot")
def _may_become(tensor: Tensor, source: Tensor) -> bool:
    """The only question that torch asks before `plain.data = sharded`, which would leave `plain` a null pointer.

    Torch sends it here only for subclasses that dispatch in Python. Those of other libraries get torch's own answer.
    """
    if isinstance(source, Sharded) and not isinstance(tensor, Sharded):
        raise UsageError(
            f"a plain tensor cannot take a sharded one for its .data, at {users_line()}; write "
            "parameter.data.copy_(rows), or make a sharded parameter with torch.nn.Parameter(rows)"
        )
    own_answer = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch.ops.aten._has_compatible_shallow_copy_type.default._op_dk(own_answer, tensor, source)


def part_of(tensor: Tensor) -> Part:
    tensor = unwrapped(tensor)
    return tensor.cell.read() if isinstance(tensor, Sharded) else Part(tensor)


def unwrapped(tensor: Any) -> Tensor:
    """What PyG's `Index` or `EdgeIndex` holds, which may be sharded."""
    return tensor.as_tensor() if hasattr(type(tensor), "as_tensor") else tensor


def wrap(family: Family, part: Part, history: int | None = None) -> Sharded:
    """Contiguous on every rank, so that all take the same path through `reshape` and its like."""
    history = family.operation[1] if history is None else history
    local = part.local.contiguous()
    cell = Cell(family, part if local is part.local else part._replace(local=local), part.shape, history)
    return on_cell(cell, local.dtype, local.device)


def deferred(family: Family, name: str, make: Callable[[], Part], like: Tensor) -> Sharded:
    """A tensor with the shape and type of `like`, whose part is made at first use."""
    return on_cell(Cell(family, make, like.shape, history_of(name)), like.dtype, family.world.device)


def on_cell(cell: Cell, dtype: torch.dtype, device: torch.device) -> Sharded:
    strides, offset = (cell.meta.stride(), cell.meta.storage_offset()) if isinstance(cell, ViewCell) else (None, None)
    kind = cell.family.tensor_type
    tensor: Any = Tensor._make_wrapper_subclass(kind, cell.shape, strides, offset, dtype=dtype, device=device)
    tensor.cell = cell
    return tensor


def history_of(name: str) -> int:
    """Python hashes text differently in each process."""
    return zlib.crc32(name.encode())
