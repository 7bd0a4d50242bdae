"""A stand-in for a CUDA graph, on the CPU. It is as strict as one, and also refuses sums in no fixed order."""

import sys
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ATOMIC = (aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_)


class Strict(TorchDispatchMode):
    """Refuses what would make a GPU wait, and what it would add up in no fixed order. Counts the rest."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_number = operation is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        assert by_number or not _WAITS & set(operation.tags), f"{operation} waits for the device"
        assert operation is not aten.lift_fresh.default, "a value of the host is copied to the device"
        if operation.overloadpacket in _ATOMIC and args[0].is_floating_point():
            # One term for each row, as in the gradient of the cross-entropy, has only one order.
            assert args[2].shape[1:] == (1,) and args[1] == 1, f"{operation} uses atomics"
        if operation.overloadpacket in (aten.cumsum, aten.cumsum_):
            assert not args[0].is_floating_point(), f"{operation} uses atomics"
        self.count += 1
        return self.call(operation, args, kwargs or {})

    def call(self, operation, args, kwargs):
        return operation(*args, **kwargs)

    def run(self, step):
        """Code that asks a tensor where it is takes the branch that it takes on a GPU."""
        with patch.object(torch.Tensor, "is_cpu", False), _refused("tolist"), _refused("numpy"), self:
            return step()


def _refused(name):
    """A way to the values that the dispatcher does not see. Triton's interpreter, which runs unwatched, may use it."""
    method = getattr(torch.Tensor, name)

    def guarded(*args, **kwargs):
        assert _get_current_dispatch_mode() is None, f"{name} waits"
        return method(*args, **kwargs)

    return patch.object(torch.Tensor, name, guarded)


@dataclass(frozen=True)
class _Address:
    """All that a recording knows of a tensor. It does not keep the memory alive."""

    memory: weakref.ref
    layout: tuple | None

    @classmethod
    def of(cls, tensor):
        if tensor.layout != torch.strided:
            return cls(weakref.ref(tensor), None)
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls(weakref.ref(tensor.untyped_storage()), layout)

    def tensor(self):
        memory = self.memory()
        assert memory is not None, "a replay uses memory that has been freed"
        return memory if self.layout is None else torch.empty(0, dtype=self.layout[0]).set_(memory, *self.layout[1:])


class _Recording(Strict):
    """Notes each operation with its tensors' addresses. Any other argument stays as it is for good."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.pool = set()
        """The memory that the step has allocated."""
        self.earlier = {}
        """Other memory that it has touched, and what that held."""

    def call(self, operation, args, kwargs):
        for storage in _storages((args, kwargs)) - self.pool - self.earlier.keys():
            self.earlier[storage] = storage.clone()
        result = operation(*args, **kwargs)
        self.pool |= _storages(result) - self.earlier.keys()
        self.operations.append((operation, tree_map_only(torch.Tensor, _Address.of, (args, kwargs, result))))
        return result

    def launch(self, launch, *args, **kwargs):
        """A Triton kernel is one operation, whatever the interpreter does with torch."""
        with _disable_current_modes():
            self.call(launch, args, kwargs)

    def undo(self):
        """A CUDA graph records without running, which cannot be done here."""
        while self.earlier:
            storage, values = self.earlier.popitem()
            storage.copy_(values)
        for storage in self.pool:
            storage.fill_(0xFF)  # NaN

    @torch.no_grad()
    def replay(self):
        for operation, addresses in self.operations:
            args, kwargs, results = tree_map(lambda a: a.tensor() if isinstance(a, _Address) else a, addresses)
            for place, values in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(place, torch.Tensor) and place.untyped_storage() is not values.untyped_storage():
                    place.copy_(values)


def _storages(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)
    return {tensor.untyped_storage() for tensor in tensors}


def _launches_go_to(recording):
    launcher = sys.modules.get("dgcn.kernels.triton.launcher")
    if launcher is None:
        return nullcontext()
    launch = launcher.Launcher.__call__
    return patch.object(
        launcher.Launcher, "__call__", lambda *args, **kwargs: recording.launch(launch, *args, **kwargs)
    )


class CpuGraph:
    """A `StepGraph`."""

    def __init__(self):
        self.recording = None

    def has_room(self):
        return True

    def warm_up(self, step):
        return step()

    def capture(self, step):
        recording = _Recording()
        try:
            with _launches_go_to(recording):
                result = recording.run(step)
        finally:
            recording.undo()
        self.recording = recording
        return result

    def replay(self):
        self.recording.replay()

    def release(self):
        self.recording = None
