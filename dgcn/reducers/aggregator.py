"""A reducer bound to a model's parameters: overlap with backward, double buffering, headers and diagnostics."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.comm import all_equal, meet
from dgcn.comm.sharded import has_met_rows, is_replica, replicated_parameters, whole_shape
from dgcn.errors import DataError, UsageError
from dgcn.reducers.buckets import plan_buckets
from dgcn.reducers.compressor import AllReduce, require
from dgcn.reducers.header import Header, decode_header, encode_flags, encode_header
from dgcn.reducers.reducer import Reducer
from dgcn.reducers.replicas import broadcast_from_first, compare_replicas
from dgcn.reducers.saving import detached, json_tensor, own_state, read_json
from dgcn.reducers.step import ReductionStep, check_gradient

_log = logging.getLogger("dgcn.reducers")


@dataclass
class Aggregate:
    """One step's sums over the ranks, as `Aggregator.finish` returns them.

    Args:
        gradients: by parameter name. Empty if there is nothing to apply: no rank had samples, or the step was deferred.
        header: the totals of the ranks' headers.
        used: for each parameter, how many ranks had a gradient; only `synchronise` counts them.
    """

    gradients: dict[str, Tensor]
    header: Header
    used: Tensor | None = None


class Aggregator:
    """Sums a model's gradients over the ranks, with a `Header` of counts and losses.

    Each step is `begin()`, backward, `finish()` and `apply()`, on every rank. Building one is collective: it checks
    that the ranks agree, and copies rank 0's parameters and buffers.

    Sharded parameters, such as a `dgcn.nn.VertexEmbedding`'s, are never copied, compared or sent. Their gradients are
    whole already, so `apply` passes them on in the step that made them, even if the sums are delayed or deferred.

    Args:
        model: the same on every rank.
        reducer: from `make_reducer`.
        overlap: start complete buckets during backward, from the second step on.
        double_buffer: deliver each step's sums one step later, while the next are in flight.
        report_unused: count and log the parameters that have no gradient on this rank.
        time_every: record each bucket's time every so many steps; 0 is never.
        around_hooks: makes the context in which the work during backward runs, for a timer or a profiler.
    """

    _counts_users = False
    _on_sharded_rows = False
    """Whether the model computes on sharded tensors. A plain gradient is then whole already, and not a rank's share."""

    def __init__(
        self,
        model: nn.Module,
        reducer: Reducer,
        *,
        overlap: bool = True,
        double_buffer: bool = False,
        report_unused: bool = True,
        time_every: int = 0,
        around_hooks: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        require(time_every >= 0, f"the timing interval must not be negative, but is {time_every}")
        self.reducer = reducer
        self.unused: list[str] = []
        """The parameters that had no gradient on this rank in the last step."""
        self._model = model
        lazy = [name for name, tensor in model.named_parameters() if nn.parameter.is_lazy(tensor)]
        require(not lazy, f"{', '.join(lazy)} have no shape yet; run the model once before reducing its gradients")
        trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        require(bool(trainable), "the model has no trainable parameters")
        replicas = replicated_parameters(model)
        self._parameters = {name: tensor for name, tensor in trainable.items() if name in replicas}
        self._sharded = {name: tensor for name, tensor in trainable.items() if name not in replicas}
        require(not (self._sharded and reducer.average), "a sharded parameter's gradient is a sum; leave out average=")
        self._sharded_is_due = False
        self._on_sharded_rows = self._on_sharded_rows or any(map(has_met_rows, self._sharded.values()))
        self._like = next(iter((self._parameters or self._sharded).values()))
        """Headers take its device and precision."""
        self._overlap = overlap
        self._double_buffer = double_buffer
        plain = isinstance(reducer.compressor, AllReduce) and not (double_buffer or time_every)
        # The local gradients are the sums, and need not even be copied.
        self.alone = plain and reducer.group.size == 1
        self._report_unused = report_unused
        self._time_every = time_every
        self._around_hooks = around_hooks
        self._unused_steps: Counter[str] = Counter()
        self._timing: dict[str, Any] | None = None
        self._hooks: list[Any] = []
        self._backward: _Backward | None = None
        self._pending: tuple[ReductionStep, Header] | None = None
        self._ready: Aggregate | None = None
        self._overlap_is_safe: bool | None = None
        everything = [*model.named_parameters(), *model.named_buffers()]
        layout = [(name, whole_shape(tensor), tensor.dtype) for name, tensor in everything]
        reducer.group.follow(self._like.device)
        reducer.agree_on(layout, overlap=overlap, double_buffer=double_buffer, parameters=list(self._parameters))
        broadcast_from_first(reducer.group, [*replicas.values(), *filter(is_replica, model.buffers())])
        self._plan()

    def begin(self, header: Header | None = None, *, flush: bool | None = None, aggregate: bool | None = None) -> None:
        """Call it before backward, with this rank's `header`. `flush` and `aggregate` are as in `Reducer.reduce`."""
        require(self._backward is None, "begin() was called twice without finish()")
        if not self._double_buffer:
            self._require_drained("start a step")  # a loaded state may have brought sums with it
        if self._cap != self.reducer.bucket_cap:
            self._plan()
        header = header or Header()
        self._look_for_rows()
        if self._sharded and self._double_buffer and header.samples is not None:
            raise UsageError("with double buffering, the samples are counted too late for a sharded parameter's update")
        encoded = encode_header(header, self._like)
        mode = self.reducer.step_mode(flush, aggregate)
        self._backward = _Backward(header, encoded, mode, self.reducer.group.traffic.collectives, {}, [])

    def submit(self, name: str, gradient: Tensor) -> None:
        """Hand in the finished `gradient` of parameter `name`, in any order. `finish` takes the rest from `.grad`."""
        backward = self._backward
        if backward is None:
            raise UsageError("submit() needs begin() first")
        require(name in self._parameters, f"{name!r} is not a trainable parameter of the model")
        require(name not in backward.gradients, f"the gradient of {name!r} was submitted twice in one step")
        check_gradient(name, gradient)
        expected = self._parameters[name]
        if gradient.shape != expected.shape or gradient.dtype != expected.dtype:
            found, wanted = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (gradient, expected))
            raise UsageError(f"the gradient of {name!r} is {found}, but the parameter is {wanted}")
        backward.gradients[name] = self._as_share(gradient)
        if self._overlap_is_safe is None:
            backward.arrivals.append((name, self.reducer.group.traffic.collectives - backward.collectives))
        elif self._overlap_is_safe:
            early = self._buckets[backward.launched : -1]
            for bucket in early:
                if not all(member in backward.gradients for member in bucket):
                    break
                self._launch(backward)

    def finish(self) -> Aggregate | None:
        """Reduce the rest. With double buffering, return the previous step's sums: None the first time."""
        backward = self._backward
        if backward is None:
            raise UsageError("finish() needs begin() first")
        self._look_for_rows()
        self._collect_missing(backward)
        self._sharded_is_due = bool(self._sharded)
        if self.alone:
            return self._finish_alone(backward)
        if self._overlap_is_safe is None:
            # Backward may run collectives of its own, and ours can go between them only if all ranks reach the
            # same places. The first step is a rehearsal that finds out.
            self._meet()
            self._overlap_is_safe = all_equal(self.reducer.group, backward.arrivals)
        while backward.launched < len(self._buckets):
            self._launch(backward)
        assert backward.step is not None
        self._backward = None
        self._pending = (backward.step, backward.header)
        if not self._double_buffer:
            self._settle()
        ready, self._ready = self._ready, None
        return ready

    def drain(self) -> Aggregate | None:
        """The sums that double buffering still holds, if any."""
        require(self._backward is None, "cannot drain between begin() and finish()")
        self._settle()
        ready, self._ready = self._ready, None
        return ready

    def send_deferred(self) -> Aggregate | None:
        """After `drain`: if the last step was deferred, the sums that it would have given, and otherwise None."""
        self._require_drained("send the deferred gradients")
        if not self.reducer.deferred:
            return None
        step = self.reducer.begin(*self.reducer.step_mode(None, True))
        step.memory_only = True
        for bucket in self._buckets:
            zeros = {name: torch.zeros_like(self._parameters[name]) for name in bucket}
            step.launch(zeros, last=bucket is self._buckets[-1])
        return Aggregate(step.finish(), Header())

    def apply(self, aggregate: Aggregate | None) -> bool:
        """Make the sums in `aggregate` the parameters' `.grad`; return whether the optimiser should step."""
        sums = aggregate.gradients if aggregate else {}
        sharded_is_due = self._sharded_is_due and not (aggregate and aggregate.header.samples == 0)
        self._sharded_is_due = False
        if not (sums or sharded_is_due):
            return False
        for name, parameter in self._parameters.items():
            parameter.grad = laid_out_like(parameter, sums[name]) if sums else None
        for parameter in self._sharded.values():
            if not sharded_is_due:
                parameter.grad = None
            elif parameter.grad is None:  # the optimiser must count the same steps on all ranks
                parameter.grad = torch.zeros_like(parameter)
        return True

    def check_replicas(self, tolerance: float = 0.0) -> None:
        """Compare checksums of the replicated parameters, and raise on every rank with the names of any that differ.

        A parameter may be as far from rank 0's as `tolerance` times its norm.
        """
        compare_replicas(self.reducer.group, replicated_parameters(self._model), tolerance)

    def reset(self) -> None:
        """Forget residuals, momentum and warm starts."""
        self._require_drained("reset")
        self.reducer.reset()

    def close(self) -> None:
        """Take the hooks off the parameters."""
        while self._hooks:
            self._hooks.pop().remove()

    def statistics(self) -> dict[str, Any]:
        """The reducer's totals and the diagnostics, ready for JSON."""
        sizes = [sum(self._parameters[name].nbytes for name in bucket) for bucket in self._buckets]
        return {
            **self.reducer.statistics(),
            "buckets": [{"names": names, "bytes": size} for names, size in zip(self._buckets, sizes, strict=True)],
            "overlapping": bool(self._overlap_is_safe),
            "unused_steps": dict(self._unused_steps),
            "timing": self._timing,
        }

    def state_dict(self) -> dict[str, Tensor]:
        """This rank's state, with the sums not yet applied. With double buffering, all ranks must call it together."""
        require(self._backward is None, "cannot save the state between begin() and finish()")
        self._settle()
        state = self.reducer.state_dict()
        if self._ready is not None:
            state.update((f"pending/{name}", detached(total)) for name, total in self._ready.gradients.items())
            header = self._ready.header
            metrics = {name: (float(total), count) for name, (total, count) in header.metrics.items()}
            loss = None if header.loss is None else float(header.loss)
            state["header"] = json_tensor([header.samples, header.labelled, loss, metrics])
        return state

    def load_state_dict(self, state: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> None:
        """Load a `state`, as `Reducer` does. Without double buffering, next `drain` and apply the saved sums."""
        self._require_drained("load a state")
        own = own_state(state, self.reducer.group)
        ready = self._read_pending(own) if "header" in own else None
        self.reducer.load_state_dict(own)
        self._ready = ready

    def _read_pending(self, state: Mapping[str, Tensor]) -> Aggregate:
        saved = {key.removeprefix("pending/"): state[key] for key in state if key.startswith("pending/")}
        if saved and _shapes(saved.items()) != _shapes(self._parameters.items()):
            raise DataError("the saved state's pending gradients belong to another model")
        gradients = {name: detached(total).to(self._parameters[name]) for name, total in saved.items()}
        samples, labelled, loss, metrics = read_json(state["header"])
        total = partial(self._like.new_tensor, dtype=torch.promote_types(self._like.dtype, torch.float32))
        metrics = {name: (total(value), count) for name, (value, count) in metrics.items()}
        return Aggregate(gradients, Header(samples, labelled, None if loss is None else total(loss), metrics))

    def _require_drained(self, action: str) -> None:
        idle = self._backward is None and self._pending is None and self._ready is None
        require(idle, f"cannot {action} while gradients are pending; drain them first")

    def _plan(self) -> None:
        self._cap = self.reducer.bucket_cap
        sizes = {name: tensor.nbytes for name, tensor in self._parameters.items()}
        self._buckets = plan_buckets(sizes, self._cap) or [[]]  # with no replicas, the header still travels
        # The last bucket is complete only when backward ends, so one bucket needs no hooks.
        useful = self._overlap and len(self._buckets) > 1 and self.reducer.group.size > 1
        self._overlap_is_safe = None if useful else False
        self._watch(useful)

    def _watch(self, overlapping: bool) -> None:
        self.close()
        for name, parameter in self._parameters.items() if overlapping else ():
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, name)))

    def _accumulated(self, name: str, parameter: Tensor) -> None:
        if self._backward is not None and parameter.grad is not None:
            with self._around_hooks():
                self.submit(name, parameter.grad)

    def _local_gradient(self, name: str) -> Tensor | None:
        return self._parameters[name].grad

    def _look_for_rows(self) -> None:
        """A parameter that meets sharded rows gets a hook, which may be after the aggregator was built."""
        hooked = (parameter for parameter in self._parameters.values() if parameter._backward_hooks)
        self._on_sharded_rows = self._on_sharded_rows or any(map(has_met_rows, hooked))

    def _as_share(self, gradient: Tensor) -> Tensor:
        ranks = self.reducer.group.size
        return gradient / ranks if self._on_sharded_rows and ranks > 1 else gradient

    def _collect_missing(self, backward: _Backward) -> None:
        unused = []
        for name, parameter in self._parameters.items():
            if name not in backward.gradients:
                gradient = self._local_gradient(name)
                if gradient is None:
                    unused.append(name)
                    gradient = torch.zeros_like(parameter)
                check_gradient(name, gradient)
                backward.gradients[name] = self._as_share(gradient)
        if self._counts_users and not self.alone:
            used = encode_flags([name not in unused for name in self._parameters], self._like)
            backward.encoded = used if backward.encoded is None else torch.cat([backward.encoded, used])
        if self._report_unused:
            self.unused = unused
            if unused:
                self._unused_steps.update(unused)
                _log.info("rank %d has no gradient for %s", self.reducer.group.rank, ", ".join(unused))

    def _finish_alone(self, backward: _Backward) -> Aggregate:
        self._backward = None
        totals = self.reducer.totals
        totals.steps += 1
        totals.gradients += len(backward.gradients)
        totals.gradient_bytes += sum(gradient.nbytes for gradient in backward.gradients.values())
        header = Header() if backward.encoded is None else decode_header(backward.encoded, backward.header)
        return Aggregate({} if header.samples == 0 else backward.gradients, header)

    def _meet(self) -> None:
        if self._on_sharded_rows:
            meet(self.reducer.group, "summing a model's gradients")

    def _launch(self, backward: _Backward) -> None:
        self._meet()
        if backward.step is None:
            self._settle()  # this step's input includes the last one's residual
            backward.step = self.reducer.begin(*backward.mode)
        gradients = {name: backward.gradients[name] for name in self._buckets[backward.launched]}
        if backward.header.samples == 0:
            gradients = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        backward.launched += 1
        last = backward.launched == len(self._buckets)
        backward.step.launch(gradients, last, backward.encoded if last else None)

    def _settle(self) -> None:
        if self._pending is None:
            return
        (step, fields), self._pending = self._pending, None
        step.wait()
        summed, used = step.header, None
        if self._counts_users and summed is not None:
            summed, used = summed.tensor_split([-len(self._parameters)])
        header = Header() if summed is None else decode_header(summed, fields)
        sums = step.finish(discard=header.samples == 0)
        self._ready = Aggregate(sums if step.aggregate and header.samples != 0 else {}, header, used)
        number = self.reducer.totals.steps
        if self._time_every and number % self._time_every == 0:
            self._timing = {"step": number, "bucket_seconds": step.seconds}
            _log.info("step %d spent %.2f ms on %d buckets", number, 1000 * sum(step.seconds), len(step.seconds))


@dataclass
class _Backward:
    """A step between `begin` and `finish`."""

    header: Header
    encoded: Tensor | None
    mode: tuple[bool, bool]
    collectives: int
    gradients: dict[str, Tensor]
    arrivals: list[tuple[str, int]]
    """Each gradient as it came, with the number of collectives that backward had started by then."""
    step: ReductionStep | None = None
    launched: int = 0


def laid_out_like(parameter: Tensor, total: Tensor) -> Tensor:
    return total if parameter.is_contiguous() else torch.empty_like(parameter).copy_(total)


def _shapes(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors}
