"""Any reducer as a communication hook of torch's DistributedDataParallel."""

# No `from __future__ import annotations`: DDP compares the hook's annotations as objects.

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from dgcn.comm.sharded import is_replica
from dgcn.reducers.compressor import Compressor, require
from dgcn.reducers.reducer import Reducer
from dgcn.reducers.step import ReductionStep, check_gradient


class _HookState:
    """Makes one step of DDP's buckets. State is kept by parameter, so it does not matter that DDP regroups them."""

    def __init__(self, reducer: Reducer, model: torch.nn.Module) -> None:
        self._reducer = reducer
        self._names: dict[Tensor, str] = {tensor: name for name, tensor in model.named_parameters()}
        self._step: ReductionStep | None = None
        self._launched: list[tuple[Future[Tensor], Tensor, dict[str, Tensor]]] = []

    def launch(self, bucket: dist.GradBucket) -> Future[Tensor]:
        reducer, buffer, parameters = self._reducer, bucket.buffer(), bucket.parameters()
        check_gradient(self._names[parameters[0]], buffer)
        if self._step is None or bucket.index() == 0:
            self._step, self._launched = reducer.begin(*reducer.step_mode(None, None)), []
            self._step.may_overwrite = True
            # DDP may skip buckets of unused parameters, even the last. Its own callback, which waits, runs after ours.
            if torch._C._current_graph_task_id() != -1:
                torch.autograd.Variable._execution_engine.queue_callback(partial(self._end_of_backward, self._step))
        pairs = zip(parameters, bucket.gradients(), strict=True)
        gradients = {self._names[parameter]: _laid_out_like(parameter, view) for parameter, view in pairs}
        self._step.launch(gradients, bucket.is_last())
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._launched.append((future, buffer, gradients))
        if bucket.is_last():  # DDP waits for no future before this
            self._finish(self._step)
        return future

    def _end_of_backward(self, step: ReductionStep) -> None:
        if step is self._step:
            step.launch({}, last=True)
            self._finish(step)

    def _finish(self, step: ReductionStep) -> None:
        sums = step.finish()
        for future, buffer, gradients in self._launched:
            for name, view in gradients.items():
                if sums[name].data_ptr() != view.data_ptr():
                    view.copy_(sums[name])
            future.set_result(buffer)
        self._step, self._launched = None, []


def _laid_out_like(parameter: Tensor, view: Tensor) -> Tensor:
    """DDP stores a channels-last gradient in its parameter's order, but shows it as if it were contiguous."""
    permuted = not parameter.is_contiguous() and torch.empty_like(parameter).stride() == parameter.stride()
    return view.as_strided(parameter.shape, parameter.stride()) if permuted else view


def _hook(state: _HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    return state.launch(bucket)


def register_ddp_hook(
    model: DistributedDataParallel,
    reducer: str | Compressor = "dense",
    *,
    optimizer: torch.optim.Optimizer | None = None,
    **settings: Any,
) -> Reducer:
    """Make `model` average its gradients with a reducer. Collective; call it before the first backward pass.

    Args:
        model: its process group and its buckets are the reducer's.
        reducer: a spec or a `Compressor`, as in `make_reducer`.
        optimizer: given to `Reducer.take_over`.
        **settings: those of `Reducer`, but for `bucket_bytes`; `average` is on by default.

    Returns:
        The `Reducer`, for its statistics and state.
    """
    require(isinstance(model, DistributedDataParallel), "wrap the model in DistributedDataParallel first")
    sharded = [name for name, tensor in model.module.named_parameters() if not is_replica(tensor)]
    require(not sharded, f"DistributedDataParallel would treat the sharded {sharded} as replicas; use dgcn.wrap")
    require("bucket_bytes" not in settings, "DistributedDataParallel makes the buckets; set its bucket_cap_mb")
    built = Reducer(reducer, model.process_group, **{"average": True, **settings})
    require(built.step_mode(None, None)[1], "with aggregate=false the replicas would drift apart; use DDP's no_sync()")
    built.serial = False  # DDP's own buckets overlap with backward in the same way
    built.group.follow(next(model.module.parameters()).device)
    built.agree_on([])
    if optimizer is not None:
        built.take_over(optimizer, model.module.named_parameters())
    model.register_comm_hook(_HookState(built, model.module), _hook)
    return built
