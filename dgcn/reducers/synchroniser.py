"""An aggregator that drives itself, so that an ordinary training loop needs no change."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.comm.sharded import Spread, TakesShares, replicated_parameters
from dgcn.reducers.aggregator import Aggregate, Aggregator, laid_out_like
from dgcn.reducers.compressor import Compressor, require
from dgcn.reducers.reducer import Reducer
from dgcn.reducers.replicas import require_alike

_PASSES_BETWEEN_CHECKS = 32


class Synchroniser(Aggregator):
    """Every backward pass through the model is one step. Build one with `synchronise`."""

    _counts_users = True

    def __init__(self, model: nn.Module, reducer: Reducer, *, on_sharded_rows: bool = False, **options: Any) -> None:
        self._on_sharded_rows = on_sharded_rows
        self._at_end: weakref.ref[Any] | None = None
        self._earlier: dict[str, Tensor] = {}
        """Sums of earlier passes, kept out of `.grad` during this one so that they are not summed again."""
        self._fresh: set[str] = set()
        self._passes = 0
        previous = _attached_to(model)
        super().__init__(model, reducer, **options)
        for synchroniser in previous:
            synchroniser.close()
        self._frozen = {name: tensor for name, tensor in model.named_parameters() if not tensor.requires_grad}

    def apply(self, aggregate: Aggregate | None) -> bool:
        """Add the sums to the parameters' `.grad`; return whether there were any."""
        if aggregate is None or not aggregate.gradients:
            return False
        for position, (name, parameter) in enumerate(self._parameters.items()):
            total = aggregate.gradients[name]
            # As in one process, a parameter that no rank used has no gradient, and optimisers leave it alone.
            in_doubt = self._double_buffer or name not in self._fresh
            if in_doubt and aggregate.used is not None and not aggregate.used[position] and not total.any():
                continue
            if parameter.grad is not None:
                parameter.grad.add_(total)
            else:
                parameter.grad = laid_out_like(parameter, total)
        return True

    def _watch(self, overlapping: bool) -> None:
        if self._hooks or self.alone:
            return
        for name, parameter in self._parameters.items():
            self._hooks.append(parameter.register_hook(TakesShares(self._arriving, name)))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, name)))

    def _arriving(self, name: str, gradient: Tensor | None) -> Tensor | None:
        parameter = self._parameters[name]
        if not _accumulates(parameter):
            return gradient.as_plain() if isinstance(gradient, Spread) else gradient
        # Autograd drops the callback of a pass that fails, which is how we learn of the failure.
        if self._at_end is None or self._at_end() is None:
            self._abandon()
            self._look_for_rows()
            at_end = partial(self._end_pass)
            self._at_end = weakref.ref(at_end)
            torch.autograd.Variable._execution_engine.queue_callback(at_end)
        if name not in self._fresh and parameter.grad is not None:
            self._earlier[name], parameter.grad = parameter.grad, None
        if isinstance(gradient, Spread):
            return gradient.as_share(self.reducer.group.size)
        return None if gradient is None else super()._as_share(gradient)

    def _as_share(self, gradient: Tensor) -> Tensor:
        return gradient  # it became one as it arrived

    def _accumulated(self, name: str, parameter: Tensor) -> None:
        if self._backward is None:
            self.begin()
        if parameter.grad is None:  # Hooks also fire where a backward has returned None.
            return
        self._fresh.add(name)
        if self._overlap_is_safe is not False:
            self.submit(name, parameter.grad)

    def _local_gradient(self, name: str) -> Tensor | None:
        return self._parameters[name].grad if name in self._fresh else None

    def _end_pass(self) -> None:
        self._at_end = None
        stepped = self._backward is not None
        sums = self.finish() if stepped else None
        for name in self._fresh:
            self._parameters[name].grad = None
        for name, earlier in self._earlier.items():
            self._parameters[name].grad = earlier
        one_pass_only = stepped and self.reducer.memory.does_optimisers_work
        repeated = one_pass_only and any(p.grad is not None and p.grad.any() for p in self._parameters.values())
        with torch.no_grad():
            self.apply(sums)
        self._earlier, self._fresh = {}, set()
        require(not repeated, "accumulating passes would repeat the weight decay or momentum; leave out optimizer=")
        thawed = ", ".join(name for name, tensor in self._frozen.items() if tensor.requires_grad)
        require(not thawed or self._on_sharded_rows, f"{thawed} became trainable after synchronise(); call it again")
        if stepped:
            self._check_now_and_then()

    def _check_now_and_then(self) -> None:
        """A script's own `reset_parameters()` would otherwise leave each rank training another model."""
        due, self._passes = self._passes % _PASSES_BETWEEN_CHECKS == 0, self._passes + 1
        if due and self.reducer.group.size > 1:
            require_alike(self.reducer.group, replicated_parameters(self._model))

    def _abandon(self) -> None:
        if self._backward is not None and self._backward.step is not None:
            self.reducer.failure = "backward failed after some gradients were sent"
        self._backward, self._earlier, self._fresh = None, {}, set()


def _accumulates(parameter: Tensor) -> bool:
    """Whether this pass adds to the parameter's `.grad`. Under `torch.autograd.grad`, torch refuses the question."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:
        return False


def _attached_to(model: nn.Module) -> set[Synchroniser]:
    hooks = (hook for tensor in model.parameters() for hook in (tensor._backward_hooks or {}).values())
    owners = (getattr(hook.func, "__self__", None) for hook in hooks if isinstance(hook, partial))
    return {owner for owner in owners if isinstance(owner, Synchroniser)}


def synchronise(
    model: nn.Module,
    group: Any = None,
    reducer: str | Compressor = "dense",
    *,
    optimizer: torch.optim.Optimizer | None = None,
    overlap: bool = True,
    double_buffer: bool = False,
    **settings: Any,
) -> Synchroniser:
    """Give all ranks the weights of rank 0, and make every `backward()` add the sum over ranks to `.grad`.

    Collective, as is every backward pass from now on. Calling it again on the same model replaces the reducer.
    Sharded parameters, such as a `dgcn.nn.VertexEmbedding`'s, keep their values and their gradients.

    Args:
        model: the same on every rank.
        group: a dgcn grid, a torch process group, or None for torch's default group.
        reducer: a spec or a `Compressor`, as in `make_reducer`.
        optimizer: given to `Reducer.take_over`. Each update must then follow exactly one backward pass.
        overlap: start complete buckets during backward, from the second step on.
        double_buffer: add each pass's sums one pass later, while the next are in flight.
        **settings: those of `Reducer`.

    Returns:
        An `Aggregator` that drives itself, for its statistics and state.
    """
    return attach(model, Reducer(reducer, group, **settings), optimizer, overlap=overlap, double_buffer=double_buffer)


def attach(model: nn.Module, reducer: Reducer, optimizer: torch.optim.Optimizer | None, **options: Any) -> Synchroniser:
    if optimizer is not None:
        reducer.take_over(optimizer, model.named_parameters())
    return Synchroniser(model, reducer, **options)
