"""From a loss to new weights: backward, the reduction of gradients, and the optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from dgcn.comm import Communicator
from dgcn.comm.sharded import ShardedParameter
from dgcn.comm.timing import PhaseTimer
from dgcn.config.updates import UpdateOptions
from dgcn.errors import DataError, UsageError
from dgcn.reducers import Aggregate, Aggregator, Header, Reducer, make_reducer
from dgcn.reducers.of_shares import ShareAggregator

_ROUNDING = 1e-4
"""How far replicas may be apart, as a share of a parameter's norm: processors of two kinds may round differently."""

# The stock optimisers import torch._dynamo when built and when stepped, which costs each rank over a second and
# 100 MB. These give the same bits, and override the two methods that would import it. Their rate is a device tensor.


class _WithoutDynamo(torch.optim.Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append({**self.defaults, **param_group})

    def step(self, closure: Any = None) -> Any:
        with torch.no_grad():
            for group in self.param_groups:
                self._step(group, [parameter for parameter in group["params"] if parameter.grad is not None])

    def _step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        raise NotImplementedError


class _Adam(_WithoutDynamo, torch.optim.Adam):
    def _step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    step=torch.zeros((), dtype=torch.float32, device=parameter.device),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
        means, squares, steps = (
            [self.state[parameter][key] for parameter in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = group["betas"]
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        gradients = [parameter.grad for parameter in parameters]
        # The fused kernel reads the rate and the step counts on the device, so it needs no `capturable`.
        adam(parameters, gradients, means, squares, [], steps, fused=True, beta1=beta1, beta2=beta2, **options)


class _SGD(_WithoutDynamo, torch.optim.SGD):
    def _step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        momentum, decay = group["momentum"], group["weight_decay"]
        for parameter in parameters:
            direction = parameter.grad.add(parameter, alpha=decay) if decay else parameter.grad
            if momentum:
                state = self.state[parameter]
                direction = state["momentum_buffer"].mul_(momentum).add_(direction) if state else direction.clone()
                state["momentum_buffer"] = direction
            parameter.addcmul_(direction, group["lr"], value=-1)  # torch's own would copy the rate to the host


def checked_reducer(options: UpdateOptions, world: Communicator, seed: int = 0) -> Reducer:
    """The reducer that the flags ask for, unless they cannot work together. It does not communicate."""
    reducer = make_reducer(
        options.reducer,
        world,
        seed=seed,
        warmup=options.dense_warmup,
        pack_bytes=int(options.pack_kib * 2**10),
        bucket_bytes=int(options.bucket_mib * 2**20),
        max_in_flight=options.buckets_in_flight,
    )
    compressor: Any = reducer.compressor
    if reducer.momentum_corrected:
        if compressor.momentum:
            raise UsageError(f"{reducer.name} takes its momentum from --optimizer sgd --momentum {compressor.momentum}")
        if not compressor.aggregate:
            raise UsageError("with aggregate=false the weights would never change; use --aggregate-every N")
        if options.aggregate_every > 1 and not compressor.accumulate_error:
            raise UsageError(f"--aggregate-every would lose gradients, because {reducer.name} is not accumulating them")
    elif options.aggregate_every > 1 or options.flush_every:
        flag = "--flush-every" if options.flush_every else "--aggregate-every"
        raise UsageError(f"{flag} needs a momentum-corrected reducer such as sketch, and {reducer.name} is not one")
    joins_all = compressor.flat and compressor.accepts(torch.Size([1]))
    has_exact_steps = options.dense_warmup or options.flush_every
    if joins_all and not has_exact_steps and options.bucket_mib < UpdateOptions.bucket_mib:
        raise UsageError(f"--bucket-mib cannot split the gradients, because {reducer.name} joins them all into one")
    return reducer


class Updater:
    """Building one is collective, and gives every rank the replicated weights and the buffers of rank 0."""

    def __init__(
        self,
        model: nn.Module,
        world: Communicator,
        options: UpdateOptions,
        seed: int,
        timer: PhaseTimer | None = None,
        *,
        on_sharded_rows: bool = False,
    ) -> None:
        self._options = options
        self._world = world
        self._timer = timer or PhaseTimer(world.traffic, world.device)
        self._steps = 0
        self.saved_rate = 0.0
        """The --lr of the job whose state was loaded, if it says."""
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._reducer = checked_reducer(options, world, seed)
        self._aggregator = (ShareAggregator if on_sharded_rows else Aggregator)(
            model,
            self._reducer,
            overlap=options.backward_overlap,
            double_buffer=options.double_buffer,
            time_every=options.time_reduction_every,
            around_hooks=partial(self._timer.phase, "gradient reduction"),
        )
        # The fused kernels take the rate as a double on the CPU, and as a float on a GPU.
        precision = torch.float64 if world.device.type == "cpu" else torch.float32
        self._rate = torch.empty((), dtype=precision, device=world.device)
        self.set_rate(options.lr)
        # Sharded parameters have a group of their own, which keeps the momentum and decay that a reducer takes over.
        kinds: dict[bool, list[Tensor]] = {}
        for parameter in self._parameters.values():
            kinds.setdefault(isinstance(parameter, ShardedParameter), []).append(parameter)
        groups = [{"params": parameters, "lr": self._rate} for parameters in kinds.values()]
        self.optimizer: torch.optim.Optimizer = (
            _Adam(groups, weight_decay=options.weight_decay)
            if options.optimizer == "adam"
            else _SGD(groups, momentum=options.momentum, weight_decay=options.weight_decay)
        )
        self._reducer.take_over(self.optimizer, self._parameters.items())

    def set_rate(self, rate: float) -> None:
        """Write the learning rate of the coming steps to the device, without waiting for it."""
        self._host_rate = rate
        self._rate.fill_(rate)

    def step(self, loss: Tensor) -> Tensor:
        """Train on this rank's share of the loss; return the whole loss of this step."""
        self._steps += 1
        aggregate = self._steps % self._options.aggregate_every == 0
        flush = _due(self._steps, self._options.flush_every) or (None if aggregate else False)
        total = self.device_step(loss, flush, aggregate)
        if _due(self._steps, self._options.check_replicas_every):
            self._check_replicas()
        return total

    def device_step(self, loss: Tensor, flush: bool | None = None, aggregate: bool = True) -> Tensor:
        """The part of `step` that the device runs: backward, the reduction and the optimiser.

        With the dense reducer and no double buffering, every call after the first issues the same operations with the
        same arguments, and none of them waits for the device.
        """
        options, timer, share = self._options, self._timer, loss.detach()
        # Double buffering delays the header with the gradients, so there the loss travels alone.
        in_header = not options.double_buffer and self._world.size > 1
        self._aggregator.begin(Header(loss=share) if in_header else None, flush=flush, aggregate=aggregate)
        self._backward(loss)
        with timer.phase("gradient reduction"):
            if not in_header:
                total = share.to(self._world.device, copy=True)
                self._world.all_reduce(total, kind="gradients").wait()
            sums = self._aggregator.finish()
            if in_header:
                assert sums is not None and isinstance(sums.header.loss, Tensor)
                total = sums.header.loss
        self._update(sums)
        return total

    @property
    def is_lone(self) -> bool:
        """Whether this rank's gradients are the sums, and the last step gave every parameter one."""
        return self._aggregator.alone and not self._aggregator.unused

    def lone_step(self, loss: Tensor) -> Tensor:
        """`step` where `is_lone`, but uncounted: it changes tensors and nothing else, as a CUDA graph does."""
        self._backward(loss)
        self.optimizer.step()
        return loss.detach()

    def count_lone_step(self) -> None:
        """The rest of `step`, which launches nothing."""
        self._steps += 1
        self._aggregator.begin()
        self._aggregator.finish()

    def drain(self) -> bool:
        """End the run: apply what is double-buffered or deferred, and check the replicas. True if the weights moved."""
        moved = False
        for held in (self._aggregator.drain, self._aggregator.send_deferred):
            with self._timer.phase("gradient reduction"):
                sums = held()
            moved |= self._update(sums)
        self._check_replicas()
        return moved

    def close(self) -> None:
        """Wait for a reduction in flight, drop it, and take the hooks off the model."""
        self._aggregator.drain()
        self._aggregator.close()

    def _backward(self, loss: Tensor) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
        with self._timer.direction("backward"):
            loss.backward()

    def _update(self, sums: Aggregate | None) -> bool:
        with self._timer.phase("optimiser"):
            if due := self._aggregator.apply(sums):
                self.optimizer.step()
        return due

    def _check_replicas(self) -> None:
        with self._timer.phase("replica check"):
            self._aggregator.check_replicas(_ROUNDING)

    def statistics(self) -> dict[str, Any]:
        return self._aggregator.statistics()

    def optimizer_tensors(self) -> list[Tensor]:
        """Those that a step changes in place."""
        return [tensor for state in self.optimizer.state.values() for tensor in state.values()]

    def optimizer_state(self) -> dict[str, Tensor]:
        """Not a copy. It is the same on all ranks, but for the rows of sharded parameters."""
        # --lr, and what a schedule last made of it: an update that is still held is applied at that rate.
        rates = torch.tensor([self._options.lr, self._host_rate], dtype=torch.float64)
        state = {"steps": torch.tensor(self._steps), "rates": rates}
        for name, parameter in self._parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                state[f"{self._options.optimizer}/{key}/{name}"] = value
        return state

    def rank_state(self) -> dict[str, Tensor]:
        """This rank's own state. Collective: it completes a reduction in flight, and refuses diverged replicas."""
        state = self._aggregator.state_dict()
        self._check_replicas()
        return state

    def load_state(self, shared: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
        """Load the model's weights first: without double buffering, a saved pending update is applied to them here."""
        if "steps" not in shared:
            raise DataError("the checkpoint holds no optimiser state")
        loaded: dict[Tensor, dict[str, Tensor]] = {}
        for entry in (entry for entry in shared if entry not in ("steps", "rates")):
            optimizer, key, name = entry.split("/", 2)
            value, parameter = shared[entry], self._parameters.get(name)
            if optimizer != self._options.optimizer:
                raise DataError(f"the checkpoint was trained with {optimizer}, not {self._options.optimizer}")
            if parameter is None or (key != "step" and value.shape != parameter.shape):
                raise DataError(f"the checkpoint's optimiser state for {name!r} does not fit this model")
            like = value.to(parameter.device) if key == "step" else parameter
            loaded.setdefault(parameter, {})[key] = torch.empty_like(like).copy_(value)
        self._aggregator.load_state_dict(own)
        self.optimizer.state.clear()
        self.optimizer.state.update(loaded)
        self._steps = int(shared["steps"])
        asked, scheduled = shared["rates"].tolist() if "rates" in shared else (0, 0)  # format 1 has none
        self.saved_rate = asked
        if asked:
            self.set_rate(scheduled * (self._options.lr / asked))
        if not self._options.double_buffer:
            self._update(self._aggregator.drain())


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
