"""Chooses a back end."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Callable
from types import ModuleType

import torch

from dgcn._util.choices import KERNELS
from dgcn.errors import UsageError, is_out_of_memory
from dgcn.kernels.base import Kernel, NeighbourKernel
from dgcn.kernels.native_kernel import NativeKernel
from dgcn.kernels.native_library import NativeUnavailableError, load_library
from dgcn.kernels.self_check import first_difference, first_difference_on_neighbours
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_products import TorchScatterProduct, TorchSparseProduct

_log = logging.getLogger("dgcn.kernels")


def make_kernel(
    name: str | Kernel = "auto", device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Kernel:
    """`auto` is the native kernel where it was built and can work, and torch anywhere else. A kernel is returned as is.

    The variable DGCN_ISA (avx512-bf16, avx512, avx2 or portable) overrides the native kernel's instruction set.
    """
    if not isinstance(name, str):
        return name
    device = torch.device(device)
    if name not in KERNELS:
        raise UsageError(f"unknown kernel {name!r}; choose one of {', '.join(KERNELS)}")
    if dtype not in (torch.float32, torch.bfloat16):
        raise UsageError(f"activations are float32 or bfloat16, not {dtype}")
    if name == "triton":
        return _triton_kernel(device, dtype)
    if name in ("torch-sparse", "torch-scatter"):
        _load(name, "sparse")
        return TorchKernel(device, name, product=TorchSparseProduct if name == "torch-sparse" else TorchScatterProduct)
    if name == "native" and device.type != "cpu":
        raise UsageError(f"the native kernel runs on the CPU, not on {device.type}; choose the torch kernel")
    # On a GPU too: Triton has not been measured against torch there.
    if name == "torch" or device.type != "cpu":
        return TorchKernel(device)
    try:
        return NativeKernel(load_library(), os.environ.get("DGCN_ISA"))
    except NativeUnavailableError as error:
        if name == "native":
            raise UsageError(f"the native kernel is unavailable: {error}") from error
        return TorchKernel(device, description=f"torch on cpu, slower than the native kernel ({error})")


def _triton_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Or torch, with a warning, unless it gives torch's results on this device."""
    if not _load("triton", "triton").knobs.runtime.interpret and device.type != "cuda":
        raise UsageError("the triton kernel needs a GPU; to test it on a CPU, set TRITON_INTERPRET=1")

    def trusts(candidate: NeighbourKernel) -> bool:
        if fault := _fault(lambda: first_difference_on_neighbours(candidate, device)):
            _log.warning("warning: triton is not used for attention and maxima, since %s; going on with torch", fault)
        return not fault

    def make() -> Kernel:
        from dgcn.kernels.triton.kernel import TritonKernel

        return TritonKernel(device, trusts=trusts)

    if not (fault := _unsupported(device) or _fault(lambda: first_difference(make(), dtype))):
        return make()
    _log.warning("warning: the triton kernel is not used, since %s; going on with the torch kernel", fault)
    return TorchKernel(device, description=f"torch on {device.type}, in place of triton ({fault})")


def _fault(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # from Triton's compiler, ptxas, the C compiler or the driver
        if is_out_of_memory(error):
            raise
        return f"it does not compile or run: {_cause(error)}"


def _unsupported(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"it needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    return None


def _cause(error: BaseException) -> str:
    """Triton wraps a cause once for each device function, and each wrapper's text is source code."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def _load(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name.replace("-", "_"))
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the {name} kernel cannot be loaded ({reason}); install dgcn[{extra}]") from error
