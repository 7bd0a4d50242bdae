"""What all tensors that descend from one call of `distribute` share."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dgcn._util.caller import users_frame, users_line
from dgcn._util.units import readable_memory
from dgcn.comm import Communicator, meet
from dgcn.errors import AssemblyWarning, UsageError
from dgcn.kernels import KeyStream
from dgcn.summa import Wire

Plan = TypeVar("Plan")

_MOST_PLANS = 512
_PLANNED_GRAPHS = 8
"""The kept plans together index at most this many times the graph's vertices and edges."""
_CANDIDATES = 62
"""A rank reports its matches as the bits of one integer."""
_SAMPLE = 16
_MOST_SAMPLES = 256


@dataclass(frozen=True, eq=False)
class _Kept:
    subject: tuple[Any, ...]
    content: Tensor | None
    length: int
    plan: Any


class Family:
    """The ranks, the layouts of the vertices, and the plans that have been made. Their changes are collective."""

    def __init__(
        self, tensor_type: type, world: Communicator, wire: Wire, dropout_keys: KeyStream, assemble_limit: int
    ) -> None:
        self.tensor_type, self.world, self.wire, self.dropout_keys = tensor_type, world, wire, dropout_keys
        self.homes: dict[int, Any] = {}
        """The `Rows` of each kind of vertices, by their number. A new tensor of that length is laid out so."""
        self.elements = 0
        """The graph's vertices and edges."""
        self.operation = "distribute", 0
        """What is being done, and the history of its operands."""
        self.adopted = WeakIdKeyDictionary()
        """The parameters that have taken rank 0's value."""
        self._assemble_limit, self._process = assemble_limit, os.getpid()
        self._kept: list[_Kept] = []
        self._samples: list[Tensor] = []
        self._warned: set[tuple[str, str]] = set()

    def meet(self, first: int = 0, second: int = 0) -> list[list[int]]:
        """Check that all ranks are in the same operation. Each group of collectives begins with this."""
        if os.getpid() != self._process:
            raise UsageError("a worker process cannot use sharded tensors; give it the result of graph.gather")
        mark = None
        if self._samples:
            values = torch.cat([sample.to(self.world.device, torch.float64) for sample in self._samples])
            weights = torch.arange(len(values), device=values.device).cos()
            mark, self._samples = ((16 * values.nan_to_num(0, 0, 0)).asinh() * weights).sum(), []
        return meet(self.world, *self.operation, (first, second), mark)

    def note(self, plain: Tensor) -> None:
        """Keep a few elements of a plain operand, by which the next meeting sees if the ranks' copies differ."""
        if self.world.size == 1 or not plain.numel() or plain.layout != torch.strided or plain.is_complex():
            return
        if len(self._samples) < _MOST_SAMPLES:
            count = min(_SAMPLE, plain.numel())
            self._samples.append(plain.take(torch.arange(count, device=plain.device) * (plain.numel() // count)))

    def plan(self, subject: tuple[Any, ...], length: int, make: Callable[[], Plan], key: Tensor | None = None) -> Plan:
        """The plan that was made for this `subject` and `key`, or a new one. All ranks pass the same `key`."""
        found = (kept for kept in self._kept if kept.subject == subject and _same(kept.content, key))
        return self._use(next(found, None) or _Kept(subject, _copy(key), length, make()))

    def agreed_plan(self, subject: tuple[Any, ...], length: int, make: Callable[[], Plan], key: Tensor) -> Plan:
        """As `plan`, for a `key` that is each rank's own. PyG rebuilds its indices in every pass, so contents count."""
        candidates = [kept for kept in self._kept if kept.subject == subject][:_CANDIDATES]
        shared = -1
        for matches in self.meet(sum(_same(kept.content, key) << bit for bit, kept in enumerate(candidates)))[0]:
            shared &= matches
        return self._use(candidates[shared.bit_length() - 1] if shared else _Kept(subject, _copy(key), length, make()))

    def _use(self, used: _Kept) -> Any:
        """The plans that were used longest ago go first."""
        room = _PLANNED_GRAPHS * max(self.elements, used.length) - used.length
        others, self._kept = [kept for kept in self._kept[:_MOST_PLANS] if kept is not used], [used]
        for kept in others:
            if (room := room - kept.length) >= 0:
                self._kept.append(kept)
        return used.plan

    def allow_assembly(self, shape: torch.Size, dtype: torch.dtype) -> None:
        """Refuse to give every rank a whole tensor that is too large, and say once for each line that it happens."""
        name, line, size = self.operation[0], users_line(), shape.numel() * dtype.itemsize
        if size > self._assemble_limit:
            raise UsageError(
                f"{name} at {line} cannot run on sharded rows, and its operand of shape {list(shape)} is too large to "
                f"assemble on every rank: {readable_memory(size)}, where distribute's assemble_limit is "
                f"{readable_memory(self._assemble_limit)}"
            )
        if shape.numel() > 1 and (name, line) not in self._warned:
            self._warned.add((name, line))
            frame = users_frame()
            place = ("backward", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
            text = f"{name} at {line} cannot run on sharded rows, so every rank assembles a tensor of {list(shape)}"
            warnings.warn_explicit(text, AssemblyWarning, *place)

    def __deepcopy__(self, memo: dict[int, Any]) -> Family:
        return self


def _copy(key: Tensor | None) -> Tensor | None:
    return None if key is None else key.clone()


def _same(kept: Tensor | None, key: Tensor | None) -> bool:
    if kept is None or key is None:
        return kept is key
    return (kept.dtype, kept.device) == (key.dtype, key.device) and torch.equal(kept, key)
