"""A reducer's steps: buckets are launched one by one, and the memory changes only when all have arrived."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dgcn.comm import Communicator
from dgcn.errors import CommunicationError, UsageError
from dgcn.reducers.compressor import CompressionContext, Compressor, Result, require
from dgcn.reducers.memory import MOMENTUM, RESIDUAL, Memory, MomentumCorrected, State, split_like, with_residual
from dgcn.reducers.rounds import announced
from dgcn.reducers.wire import PendingBucket, Rounds, Statistics, Sum

_CONCATENATION = "*"
_log = logging.getLogger("dgcn.reducers")


def check_gradient(name: str, tensor: Tensor) -> None:
    if not isinstance(name, str):
        raise UsageError(f"gradients are named by strings, not by {name!r}")
    if not isinstance(tensor, Tensor):
        raise UsageError(f"gradient {name!r} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise UsageError(f"gradient {name!r} is sparse, and reducers take dense tensors only")
    if not tensor.is_floating_point():
        raise UsageError(f"gradient {name!r} is {tensor.dtype}, and reducers take real floating-point tensors only")


def _zero_or_nan(tensors: Iterable[Tensor]) -> Tensor:
    """NaN if any element is not finite. Extremes, unlike sums, cannot overflow."""
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in torch.aminmax(tensor)]
    return torch.stack(extremes).mul_(0).sum() if extremes else torch.zeros(())


@dataclass(eq=False, repr=False)
class ReducerCore:
    """The settings that a step reads and the state that it leaves. `Reducer` explains the settings."""

    name: str
    compressor: Compressor
    memory: Memory
    group: Communicator
    average: bool
    seed: int
    warmup: int
    pack_bytes: int
    max_in_flight: int
    slow_seconds: float
    bucket_cap: int = 0
    serial: bool = False
    """Each collective is waited for as soon as it has started."""
    totals: Statistics = field(default_factory=Statistics)
    compressed_steps: int = 0
    deferred: bool = False
    """The last step's gradients wait in the memory."""
    states: dict[str, State] = field(default_factory=dict)
    caches: dict[str, dict[str, Any]] = field(default_factory=dict)
    open_step: ReductionStep | None = None
    failure: str | None = None

    def step_mode(self, flush: bool | None, aggregate: bool | None) -> tuple[bool, bool]:
        if not isinstance(self.compressor, MomentumCorrected):
            plain = not flush and aggregate is not False
            require(plain, f"only momentum-corrected reducers can flush or defer, and {self.name} is not one")
            return False, True
        flush = self.compressor.flush if flush is None else flush
        aggregate = self.compressor.aggregate if aggregate is None else aggregate
        require(aggregate or not flush, "flush sends everything, so it cannot go with aggregate=false")
        return flush, aggregate

    def begin(self, flush: bool, aggregate: bool) -> ReductionStep:
        self.require_idle("start a step")
        self.open_step = ReductionStep(self, flush, aggregate)
        return self.open_step

    def require_idle(self, action: str) -> None:
        if self.failure is not None:
            raise CommunicationError(f"cannot {action}: the ranks are out of step after a failure ({self.failure})")
        require(self.open_step is None, f"cannot {action} while gradients are pending; drain them first")

    def state_of(self, name: str, like: Tensor) -> State:
        state = self.states.get(name)
        if not state:
            return {}
        for key in (RESIDUAL, MOMENTUM):
            if key in state and state[key].shape != like.shape:
                raise UsageError(f"{name!r} has shape {list(like.shape)}, but its {key} has {list(state[key].shape)}")
        return {key: value.to(like.device) for key, value in state.items()}


class ReductionStep:
    def __init__(self, reducer: ReducerCore, flush: bool, aggregate: bool) -> None:
        self.aggregate = aggregate
        self.may_overwrite = False
        """The caller has no more use for the gradients that it hands in."""
        self.memory_only = False
        """The gradients are zeros that stand for no step at all, so momentum and weight decay do not advance."""
        self.header: Tensor | None = None
        """The sum of the header, once the step is finished."""
        self.seconds: list[float] = []
        self.pending: deque[tuple[PendingBucket, list[str]]] = deque()
        self._reducer = reducer
        self._flush = flush
        self._compressing = aggregate and not flush and reducer.totals.steps >= reducer.warmup
        self._held: dict[str, Tensor] = {}
        self._states: dict[str, State] = {}
        self._sums: dict[str, Tensor] = {}

    def launch(self, gradients: Mapping[str, Tensor], last: bool, header: Tensor | None = None) -> None:
        """Start one bucket. Packed tensors, and all that a flat compressor takes, wait for the last."""
        reducer = self._reducer
        with self._guarded():
            ready = {name: tensor for name, tensor in gradients.items() if not self._waits(tensor)}
            self._held.update((name, tensor) for name, tensor in gradients.items() if name not in ready)
            if last:
                ready.update(sorted(self._held.items()))
                self._held = {}
            exchanges = self._exchanges(ready)
            if header is not None:
                exchanges.append(self._sum_header(header))
            if not exchanges:
                return
            while len(self.pending) >= reducer.max_in_flight:
                self._wait_for_oldest()
            self.pending.append((PendingBucket(reducer.group, exchanges, reducer.totals, reducer.serial), list(ready)))
            reducer.totals.most_in_flight = max(reducer.totals.most_in_flight, len(self.pending))

    def wait(self) -> None:
        with self._guarded():
            while self.pending:
                self._wait_for_oldest()

    def finish(self, discard: bool = False) -> dict[str, Tensor]:
        """The sums. The memory is updated unless the step is discarded or a sum is not finite."""
        self.wait()
        reducer = self._reducer
        stored = reducer.states
        changed = {name: state for name, state in self._states.items() if state or stored.get(name)}
        if changed and not discard:
            with self._guarded():
                self._commit(changed)
        if not discard:
            reducer.deferred = not self.aggregate
        reducer.totals.steps += 1
        reducer.compressed_steps += self._compressing
        reducer.open_step = None
        return self._sums

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with torch.no_grad(), ExitStack() as stack:
                for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    stack.enter_context(torch.autocast(device, enabled=False))
                yield
        except BaseException as error:
            self._reducer.failure = f"{type(error).__name__}: {error}"
            raise

    def _packed(self, tensor: Tensor) -> bool:
        return tensor.nbytes <= self._reducer.pack_bytes

    def _compressed(self, tensor: Tensor) -> bool:
        return self._compressing and not self._packed(tensor) and self._reducer.compressor.accepts(tensor.shape)

    def _waits(self, tensor: Tensor) -> bool:
        return self._packed(tensor) or (self._reducer.compressor.flat and self._compressed(tensor))

    def _exchanges(self, gradients: dict[str, Tensor]) -> list[Rounds[None]]:
        reducer = self._reducer
        exchanges, joined = [], {}
        for name, tensor in gradients.items():
            self._states[name] = reducer.state_of(name, tensor)
            if not self.aggregate:
                self._defer(name, tensor)
                continue
            reducer.totals.gradients += 1
            reducer.totals.gradient_bytes += tensor.nbytes
            if not self._compressed(tensor):
                exchanges.append(self._sum_exactly(name, tensor))
            elif reducer.compressor.flat:
                joined[name] = tensor
            else:
                exchanges.append(self._compress(name, {name: tensor}))
        if joined:
            self._states[_CONCATENATION] = reducer.state_of(_CONCATENATION, next(iter(joined.values())))
            exchanges.append(self._compress(_CONCATENATION, joined))
        return exchanges

    def _compensated(self, name: str, gradient: Tensor) -> Tensor:
        gradient, state = gradient if gradient.element_size() >= 4 else gradient.float(), self._states[name]
        if self._reducer.compressor.exact:  # it loses nothing, so it remembers nothing
            return gradient
        if self.memory_only:
            return with_residual(gradient, state)
        return self._reducer.memory.compensate(name, gradient, state)

    def _defer(self, name: str, gradient: Tensor) -> None:
        self._states[name][RESIDUAL] = self._compensated(name, gradient).clone()
        self._sums[name] = gradient

    def _sum_header(self, header: Tensor) -> Rounds[None]:
        self.header = yield Sum(header)

    def _sum_exactly(self, name: str, gradient: Tensor) -> Rounds[None]:
        total = yield Sum(self._compensated(name, gradient))
        if self._flush:
            self._states[name].pop(MOMENTUM, None)
        self._deliver(name, total, gradient, self._reducer.average)

    def _compress(self, unit: str, gradients: dict[str, Tensor]) -> Rounds[None]:
        reducer, compressor = self._reducer, self._reducer.compressor
        x = self._input(gradients)
        state = self._states[unit]
        own = {key[1:]: value for key, value in state.items() if key.startswith("_")}
        group, cache = reducer.group, reducer.caches.setdefault(unit, {})
        context = CompressionContext(
            unit, group.rank, group.size, reducer.compressed_steps, reducer.seed, x.device, own, cache, group.transport
        )
        if self.may_overwrite and not (compressor.flat or compressor.exact):
            spent = gradients[unit]
            context.output = spent if spent.dtype == x.dtype and spent.is_contiguous() else None
        is_preset = type(compressor).__module__.startswith(f"{__package__}.")
        check_on = None if is_preset or group.size == 1 else x.device
        result = yield from announced(compressor.exchange(x, context), check_on)
        if not isinstance(result, Result) or result.total.numel() != x.numel():
            raise TypeError(f"{type(compressor).__name__}.exchange must return a Result whose total has x's size")
        state.update((f"_{key}", value) for key, value in context.state.items())
        reducer.memory.keep(x, result, gradients, self._states)
        for name, total in split_like(result.total, gradients).items():
            self._deliver(name, total, gradients[name], reducer.average and compressor.averages)

    def _input(self, gradients: dict[str, Tensor]) -> Tensor:
        reducer, compressor = self._reducer, self._reducer.compressor
        parts = [self._compensated(name, tensor) for name, tensor in gradients.items()]
        if compressor.flat:
            x = torch.cat([part.reshape(-1) for part in parts]).float()
        elif compressor.exact:
            x = parts[0]
        else:
            borrowed = parts[0] is next(iter(gradients.values()))
            x = parts[0].to(torch.float32, copy=borrowed).contiguous()
        if compressor.exact:
            return x
        reducer.totals.compressed_bytes += sum(tensor.nbytes for tensor in gradients.values())
        if not compressor.spreads_non_finite:
            poison = _zero_or_nan([x])
            if x.is_cuda or math.isnan(poison):
                x += poison
        return x

    def _deliver(self, name: str, total: Tensor, gradient: Tensor, average: bool) -> None:
        if average and self._reducer.group.size > 1:
            total = total.div_(self._reducer.group.size)
        self._sums[name] = total if total.dtype == gradient.dtype else total.to(gradient.dtype)

    def _wait_for_oldest(self) -> None:
        bucket, names = self.pending.popleft()
        bucket.wait()
        self.seconds.append(bucket.seconds)
        if bucket.seconds > self._reducer.slow_seconds:
            self._reducer.totals.slow_buckets += 1
            _log.info("the bucket of %s took %.0f ms", ", ".join(names), 1000 * bucket.seconds)

    def _commit(self, changed: dict[str, State]) -> None:
        stored = self._reducer.states
        verdict = _zero_or_nan(self._sums.values())
        if not verdict.is_cuda:
            if not math.isnan(verdict):
                stored.update(changed)
            return
        for name, state in changed.items():  # chosen on the device, so that the host need not wait
            stored[name] = select_state(verdict == 0, state, stored.get(name, {}))


def select_state(take_new: Tensor, new: State, old: State) -> State:
    """One state or the other, where a missing entry counts as zeros."""
    chosen = {}
    for key in {**old, **new}:
        resized = key in new and key in old and new[key].shape != old[key].shape
        chosen[key] = torch.where(take_new, new.get(key, 0), 0 if resized else old.get(key, 0))
    return chosen
