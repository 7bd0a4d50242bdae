"""The reducer as its users see it: building one, summing named tensors, and taking over from an optimiser."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dgcn.comm import gather_json, require_same
from dgcn.comm.sharded import is_replica
from dgcn.errors import UsageError
from dgcn.reducers import saving
from dgcn.reducers.buckets import plan_buckets
from dgcn.reducers.compressor import Compressor, require
from dgcn.reducers.groups import communicator_for
from dgcn.reducers.memory import CorrectedMomentum, MomentumCorrected, memory_for
from dgcn.reducers.spec import build_compressor
from dgcn.reducers.step import ReducerCore, check_gradient


class Reducer(ReducerCore):
    """Estimates the sums of gradients over a group of ranks. Every rank receives the same bits.

    Args:
        spec: a preset with its options, such as "qsgd:bits=4"; "module.Class" or "file.py:Class"; or a `Compressor`.
        group: a dgcn grid, a torch process group, or None for torch's default group (one process, if there is none).
        average: divide the sums by the number of ranks.
        seed: of the reducer's private generators.
        warmup: sum so many first steps exactly.
        pack_bytes: tensors up to this size travel together, uncompressed.
        bucket_bytes: the most bytes of gradients that share their collectives; 0 sends each tensor alone.
        max_in_flight: the most buckets that may be pending at once.
        timeout: in seconds, 30 by default, on a torch group. A grid keeps its own.
        slow_seconds: a bucket that takes longer is counted and logged.

    Attributes:
        name: the preset's canonical name.
        spec: with every option spelled out, so that `make_reducer` builds the same compressor whatever its defaults.
    """

    def __init__(
        self,
        spec: str | Compressor,
        group: Any = None,
        *,
        average: bool = False,
        seed: int = 0,
        warmup: int = 0,
        pack_bytes: int = 0,
        bucket_bytes: int = 25 * 2**20,
        max_in_flight: int = 4,
        timeout: float | None = None,
        slow_seconds: float = 0.1,
    ) -> None:
        require(warmup >= 0, f"the number of warm-up steps must not be negative, but is {warmup}")
        require(pack_bytes >= 0, f"the packing threshold must not be negative, but is {pack_bytes}")
        require(max_in_flight >= 1, f"at least one bucket must be allowed in flight, not {max_in_flight}")
        require(timeout is None or 0 < timeout < math.inf, f"the timeout must be positive, not {timeout}")
        name, self.spec, compressor = build_compressor(spec)
        ranks = communicator_for(group, timeout)
        try:
            compressor.check(ranks.size)
        except UsageError as error:
            raise UsageError(f"reducer {name}: {error}") from None
        memory = memory_for(compressor, 1.0 if average else 1 / ranks.size)
        super().__init__(
            name, compressor, memory, ranks, average, seed, warmup, pack_bytes, max_in_flight, slow_seconds
        )
        # NCCL can deadlock when two communicators have work in flight, unless a grid or NCCL itself orders them.
        ordered = ranks is getattr(group, "world", group) or os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"
        self.serial = ranks.transport == "nccl" and not ordered
        self._layout: dict[str, tuple[torch.Size, torch.dtype]] | None = None
        self.bucket_bytes = bucket_bytes

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to other ranks in its steps so far."""
        return self.totals.bytes_sent

    @property
    def exact(self) -> bool:
        """Whether the sums are exact."""
        return self.compressor.exact

    @property
    def momentum_corrected(self) -> bool:
        """Whether it belongs to the Sketched-SGD family, which can flush and defer."""
        return isinstance(self.compressor, MomentumCorrected)

    @property
    def needs_whole_gradients(self) -> bool:
        """Whether it fails where each rank holds one block of the gradient and zeros elsewhere."""
        return self.compressor.needs_whole_gradients

    @property
    def bucket_bytes(self) -> int:
        """The most bytes of gradients in a bucket; 0 sends each tensor alone. Set it between steps, on all ranks."""
        return self.bucket_cap

    @bucket_bytes.setter
    def bucket_bytes(self, cap: int) -> None:
        require(cap >= 0, f"the bucket size must not be negative, but is {cap}")
        self.require_idle("change the buckets")
        self.bucket_cap = cap
        self._layout = None

    def reduce(
        self, gradients: Mapping[str, Tensor | None], *, flush: bool | None = None, aggregate: bool | None = None
    ) -> dict[str, Tensor]:
        """Sum named tensors over the ranks. Collective; the inputs are left untouched.

        Args:
            gradients: the same names and shapes on every rank, in any order. None counts as zeros.
            flush: for a momentum-corrected preset, send all that has accumulated; by default as its options say.
            aggregate: likewise; False only accumulates, and sends nothing.

        Returns:
            The sums, under the same names.
        """
        tensors = {name: tensor for name, tensor in gradients.items() if tensor is not None}
        for name, tensor in tensors.items():
            check_gradient(name, tensor)
        flush, aggregate = self.step_mode(flush, aggregate)
        self.require_idle("start a step")
        if gpu := next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None):
            self.group.follow(gpu)
        known = self._layout
        same_names = known is not None and known.keys() == gradients.keys()
        if known is None or not same_names or any(known[n] != (t.shape, t.dtype) for n, t in tensors.items()):
            known = self._layout = self._agree_on_layout(gradients)
        device = next((tensor.device for tensor in tensors.values()), self.group.device)
        for name in gradients.keys() - tensors.keys():
            tensors[name] = torch.zeros(known[name][0], dtype=known[name][1], device=device)
        buckets = plan_buckets({name: tensors[name].nbytes for name in sorted(tensors)}, self.bucket_bytes)
        step = self.begin(flush, aggregate)
        for bucket in buckets:
            step.launch({name: tensors[name] for name in bucket}, last=bucket is buckets[-1])
        sums = step.finish()
        return {name: sums[name] for name in gradients}

    def _agree_on_layout(self, gradients: Mapping[str, Tensor | None]) -> dict[str, tuple[torch.Size, torch.dtype]]:
        """Each tensor's shape and dtype. A rank that lacks a gradient learns them from one that has it."""
        own = {name: (tensor.shape, str(tensor.dtype)) for name, tensor in gradients.items() if tensor is not None}
        found = {name: kind for theirs in gather_json(self.group, own) for name, kind in theirs.items()} | own
        layout = {
            name: (torch.Size(shape), getattr(torch, dtype.removeprefix("torch.")))
            for name, (shape, dtype) in sorted(found.items())
            if name in gradients
        }
        shapeless = sorted(gradients.keys() - layout.keys())
        self.agree_on([(name, *kind) for name, kind in layout.items()], missing=shapeless)
        require(not shapeless, f"no rank has a gradient for {', '.join(shapeless)}; leave them out, or pass zeros")
        return layout

    def take_over(self, optimizer: torch.optim.Optimizer, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        """Apply the `optimizer`'s momentum and decay to the named `parameters` just once. Call it before any step.

        A momentum-corrected preset takes both from each group of an SGD optimiser, and sets them to zero there. Every
        lossy reducer takes Adam's L2 decay in the same way. Everything else stays with the optimiser.
        Sharded parameters keep both, so where there is anything to take they need a group of their own.
        """
        memory, groups = self.memory, optimizer.param_groups
        takes_adam_decay = not self.exact
        if isinstance(self.compressor, MomentumCorrected):
            own_momentum, takes_adam_decay = self.compressor.momentum, self.compressor.take_adam_decay
            require(not own_momentum, f"reducer {self.name}: give the momentum to the optimiser, not the reducer")
        if self.momentum_corrected and isinstance(optimizer, torch.optim.SGD):
            for unsupported in ("nesterov", "dampening", "maximize"):
                used = any(group.get(unsupported) for group in groups)
                require(not used, f"reducer {self.name} cannot apply SGD's {unsupported}")
        elif isinstance(optimizer, torch.optim.Adam) and takes_adam_decay:
            # Where a step delivers no gradient, Adam would scale the decay alone up to a step of full length.
            groups = [group for group in groups if not (group.get("decoupled_weight_decay") or group["maximize"])]
        else:
            groups = []
        groups = [group for group in groups if _is_replicated(group)]
        require(not (groups and memory.decays), "this reducer has already taken over an optimiser")
        names = {parameter: name for name, parameter in parameters}
        known = all(parameter in names for group in groups for parameter in group["params"])
        require(known, "the optimiser has parameters that were not named to the reducer")
        taken = []
        for group in groups:
            position = next(at for at, each in enumerate(optimizer.param_groups) if each is group)
            memory.decays.update((names[weights], (weights, group["weight_decay"])) for weights in group["params"])
            taken.append((position, "weight_decay"))
            if isinstance(memory, CorrectedMomentum) and isinstance(optimizer, torch.optim.SGD):
                memory.momenta.update((names[weights], group["momentum"]) for weights in group["params"])
                taken.append((position, "momentum"))
        for position, key in taken:
            optimizer.param_groups[position][key] = 0
        if taken:
            optimizer.register_step_pre_hook(partial(_refuse_twice, self.name, taken))

    def reset(self) -> None:
        """Forget residuals, momentum and warm starts."""
        self.require_idle("reset")
        self.deferred = False
        self.states.clear()
        self.caches.clear()

    def statistics(self) -> dict[str, Any]:
        """This rank's totals, ready for JSON."""
        totals = self.totals
        fraction = totals.compressed_bytes / totals.gradient_bytes if totals.gradient_bytes else 0.0
        free = self.max_in_flight - (len(self.open_step.pending) if self.open_step else 0)
        names = {"reducer": self.name, "spec": self.spec}
        return {**names, **asdict(totals), "compressed_fraction": fraction, "free_slots": free}

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of this rank's state: tensors only, keyed by parameter."""
        self.require_idle("save the state")
        return saving.save(self)

    def load_state_dict(self, state: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> None:
        """Load this rank's `state`, or choose from the states of all ranks of an earlier run.

        If their number differs from the group's size, each rank takes an equal share of the summed memory.
        """
        self.require_idle("load a state")
        saving.load(self, state)

    def agree_on(self, layout: Sequence[tuple[str, torch.Size, torch.dtype]], **more: Any) -> None:
        if self.group.size == 1:
            return
        options = {key: value for key, value in vars(self.compressor).items() if _is_option(value)}
        settings = ("name", "average", "seed", "warmup", "pack_bytes", "bucket_bytes", "max_in_flight")
        described = {**{key: getattr(self, key) for key in settings}, **options, **more}
        facts = {f"the reducer's {key}": value for key, value in described.items()}
        facts.update((f"tensor {name!r}", f"{dtype}{list(shape)}") for name, shape, dtype in layout)
        require_same(self.group, "reducers or gradients", facts)


def _is_replicated(group: dict[str, Any]) -> bool:
    kinds = {not is_replica(parameter) for parameter in group["params"]}
    if len(kinds) > 1 and (group["weight_decay"] or group.get("momentum")):
        raise UsageError(
            "the reducer takes over weight decay and momentum, but not for sharded parameters such as a "
            "VertexEmbedding's; give those a parameter group of their own"
        )
    return True not in kinds


def _refuse_twice(name: str, taken: list[tuple[int, str]], optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A scheduler or a loaded state may set again what `take_over` set to zero."""
    for position, key in taken:
        if optimizer.param_groups[position][key]:
            raise UsageError(f"the optimiser's {key} was set after reducer {name} took it over, and would apply twice")


def _is_option(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | tuple)


def make_reducer(spec: str | Compressor = "dense", group: Any = None, **settings: Any) -> Reducer:
    """Build the reducer that `spec` names. It does not communicate.

    Args:
        spec: a preset with its options, such as "qsgd:bits=4"; "module.Class" or "file.py:Class"; or a `Compressor`.
        group: a dgcn grid, a torch process group, or None for torch's default group (one process, if there is none).
        **settings: those of `Reducer`, such as `warmup` and `bucket_bytes`.

    Returns:
        The `Reducer`.
    """
    return Reducer(spec, group, **settings)
