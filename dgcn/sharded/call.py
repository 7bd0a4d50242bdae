"""One call of an ATen operation, with its arguments by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from dgcn.sharded.family import Family
from dgcn.sharded.part import Part
from dgcn.sharded.tensor import Sharded, part_of, wrap

Rule = Callable[["Call"], Any]
"""Returns what the operation does, with a `Part` for any tensor; or NotImplemented, to have the operands assembled."""


class Call:
    def __init__(self, family: Family, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.family, self.op, self.args, self.kwargs = family, op, args, kwargs

    @property
    def name(self) -> str:
        return self.op._opname

    @property
    def in_place(self) -> bool:
        return self.name.endswith("_") and not self.name.endswith("__")

    def __contains__(self, name: str) -> bool:
        return name in _parameters(self.op)

    def __getitem__(self, name: str) -> Any:
        position, default = _parameters(self.op)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in _parameters(self.op) else default

    def part(self, name: str = "self") -> Part:
        return part_of(self[name])

    def tensors(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))

    def written(self) -> list[Tensor]:
        """The tensors that the operation changes."""
        names = (one.name for one in self.op._schema.arguments if one.alias_info and one.alias_info.is_write)
        return list(tensors_in(self[name] for name in names))

    def run(self, convert: Callable[[Tensor], Tensor] | None = None, /, **changes: Any) -> Any:
        """The operation with some arguments changed, and with `convert` applied to the tensors in the others."""
        names = _parameters(self.op)
        args = [changes.pop(n) if n in changes else mapped(v, convert) for n, v in zip(names, self.args, strict=False)]
        kwargs = {name: mapped(value, convert) for name, value in self.kwargs.items() if name not in changes}
        return self.op(*args, **kwargs, **changes)

    def wrap(self, part: Part) -> Tensor:
        return part.local if part.rows is None and not part.is_share else wrap(self.family, part)

    def assign(self, target: Tensor, value: Part) -> Tensor:
        """Write a result into the tensor that an in-place operation was called on."""
        part = part_of(target)
        # A plain tensor cannot become a sharded one, and is as large as what is assembled for it.
        new = value.whole(asked=True) if part.rows is None else value.at(part.rows, part.dim)
        if new is not part.local:
            part.local.copy_(new)
        return changed(target)


def changed(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Sharded):
        tensor.cell.written()
    return tensor


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def mapped(value: Any, convert: Callable[[Tensor], Any] | None) -> Any:
    if convert is not None and isinstance(value, Tensor):
        return convert(value)
    if convert is not None and type(value) in (list, tuple):
        return type(value)(mapped(member, convert) for member in value)
    return value


def table(*groups: tuple[Any, str]) -> dict[str, Any]:
    """Each group is a rule and the operations that it serves: `name` for all overloads, or `name.overload`."""
    return {name: rule for rule, names in groups for name in names.split()}


@cache
def _parameters(op: OpOverload) -> dict[str, tuple[int, Any]]:
    return {one.name: (position, one.default_value) for position, one in enumerate(op._schema.arguments)}
