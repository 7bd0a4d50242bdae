"""Every operation on a sharded tensor has one of three ends: a rule, assembled operands, or an error."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from dgcn._util.caller import users_line
from dgcn.errors import UsageError
from dgcn.sharded.boundary import adopt, assembled
from dgcn.sharded.call import Call, Rule, mapped, tensors_in
from dgcn.sharded.functions import HANDLERS
from dgcn.sharded.part import Part, in_backward
from dgcn.sharded.rules import elementwise, products, putting, reductions, taking, views
from dgcn.sharded.sparse import torch_sparse_product
from dgcn.sharded.tensor import Sharded, history_of, part_of, unwrapped

_RULES: dict[str, Rule] = {
    name: rule
    for kind in (views, elementwise, reductions, products, taking, putting)
    for name, rule in kind.RULES.items()
}
_MAKE_SPARSE = frozenset(
    [f"sparse_{form}_tensor" for form in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]
    + [f"to_sparse{form}" for form in ("", "_coo", "_csr", "_csc", "_bsr", "_bsc")]
)
_ONLY_READ_SHAPES = frozenset(
    ["__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "is_floating_point", "is_contiguous"]
)


class ShardedTensor(Sharded):
    """A tensor with the whole graph's shape and order, of which each rank holds only its rows."""

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is Tensor.backward:  # Checkpoints run inside backward, and must find this method switched on.
            return _backward(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _ONLY_READ_SHAPES:
                return function(*args, **kwargs)
            tensors = list(tensors_in((*args, *kwargs.values())))
            sharded = next((tensor for tensor in tensors if isinstance(tensor, Sharded)), None)
            if sharded is None:
                return function(*args, **kwargs)
            if function is not torch.autograd.grad:
                adopt(sharded.cell.family, tensors)
            is_foreign = isinstance(function, OpOverload | OpOverloadPacket) and not str(function).startswith("aten.")
            is_sparse = name in _MAKE_SPARSE or any(tensor.layout != torch.strided for tensor in tensors)
        # A handler's own operations come back through here, so that its plain intermediates are adopted too.
        out = HANDLERS[function](*args, **kwargs) if function in HANDLERS and "out" not in kwargs else None
        if out is None and is_foreign and str(function) in ("torch_sparse.spmm_sum", "torch_sparse.spmm_mean"):
            out = torch_sparse_product(name, *args)
        if out is not None:
            return out
        if (is_foreign or is_sparse) and not (name.endswith("_") and isinstance(args[0], Sharded)):
            return _with_assembled(function, name, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = mapped(args, unwrapped) if len(types) > 1 else args, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            rule = _rule_for(op)
            if rule is None and (out := op.decompose(*args, **kwargs)) is not NotImplemented:
                return out
            operands = (*args, *kwargs.values())
            families = [one.cell.family for one in tensors_in(operands) if isinstance(one, Sharded)]
            operation = op._opname, hash((history_of(op._name), *_histories(operands)))
            for family in reversed(families):  # of several graphs, perhaps
                family.operation = operation
            call = Call(family, op, args, kwargs)
            # An operation without a rule may keep a workspace for its backward, and leave parts of it unwritten.
            if rule is not None or not in_backward():
                _note_plain_operands(call)
            out = NotImplemented if rule is None else rule(call)
            family.operation = operation
            return _assembled(call) if out is NotImplemented else _wrapped(call, out)


def _backward(x: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
    torch.autograd.backward(x, gradient, *args, **kwargs)


def _with_assembled(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run code that reads its operands' memory itself, or that autograd knows only for plain tensors."""
    stand_ins: list[tuple[Tensor, Tensor, int]] = []

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Sharded):
            return tensor
        tensor.begin(name)
        with torch.inference_mode(False), torch.set_grad_enabled(learns):  # where writes are counted
            plain = assembled(tensor)
        stand_ins.append((tensor, plain, plain._version))
        return plain

    learns = torch.is_grad_enabled()
    out = function(*mapped(args, whole), **{key: mapped(value, whole) for key, value in kwargs.items()})
    for tensor, plain, version in stand_ins:
        if plain._version != version:
            tensor.copy_(plain)
    return out


@cache
def _rule_for(op: OpOverload) -> Rule | None:
    if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
        return None
    if op._can_decompose():  # Outside autograd, such as in inference mode, composite operations arrive whole.
        return None
    rule = _RULES.get(f"{op._opname}.{op._overloadname}") or _RULES.get(op._opname)
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return rule or (elementwise.pointwise if is_pointwise else None)


def _histories(values: Iterable[Any]) -> Iterable[Any]:
    """What must be the same on all ranks. Floats are left out, since hosts of two kinds may round them differently."""
    for value in values:
        if isinstance(value, Sharded):
            yield value.history
        elif isinstance(value, Tensor):
            yield value.numel()
        elif isinstance(value, int):
            yield value
        elif isinstance(value, list | tuple):
            yield from _histories(value)


def _note_plain_operands(call: Call) -> None:
    """What is written to may come from `torch.empty`, and so may a table of new numbers that is read only in places."""
    tensors = call.tensors()
    is_table = call.name in ("index", "index_select") and not tensors[0].is_floating_point()
    for tensor in tensors[call.in_place or is_table :]:
        if not isinstance(tensor, Sharded) and tensor is not call.kwargs.get("out"):
            call.family.note(part_of(tensor).local)


def _wrapped(call: Call, out: Any) -> Any:
    if isinstance(out, Part):
        return call.wrap(out)
    if type(out) is not tuple:
        return out
    (name, history), outs = call.family.operation, []
    for position, one in enumerate(out):
        call.family.operation = name, hash((history, position))
        outs.append(_wrapped(call, one))
    return tuple(outs)


def _assembled(call: Call) -> Any:
    """Run the operation on whole tensors, and carry its writes back."""
    is_view = any(one.alias_info and not one.alias_info.is_write for one in call.op._schema.returns)
    written = [tensor for tensor in call.written() if isinstance(tensor, Sharded)]
    if is_view or (written and torch.Tag.inplace_view in call.op.tags):
        raise UsageError(f"{call.name} at {users_line()} cannot share the memory of a sharded tensor; use graph.gather")
    wholes = {id(tensor): part_of(tensor).whole() for tensor in {id(one): one for one in call.tensors()}.values()}
    out = call.run(lambda tensor: wholes[id(tensor)])
    for tensor in written:
        if wholes[id(tensor)].shape != tensor.shape:
            raise UsageError(f"{call.name} at {users_line()} cannot resize a sharded tensor; leave out out=")
        call.assign(tensor, Part(wholes[id(tensor)]))
    originals = {id(wholes[id(tensor)]): tensor for tensor in written}
    return mapped(out, lambda whole: originals.get(id(whole), whole))
