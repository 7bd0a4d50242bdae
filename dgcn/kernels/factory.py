"""Chooses a back end."""

from __future__ import annotations

import importlib
import os

import torch

from dgcn._util.choices import KERNELS
from dgcn.errors import UsageError
from dgcn.kernels.base import Kernel
from dgcn.kernels.native_kernel import NativeKernel
from dgcn.kernels.native_library import NativeUnavailableError, load_library
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_products import TorchScatterProduct, TorchSparseProduct


def make_kernel(name: str | Kernel = "auto", device: torch.device | str = "cpu") -> Kernel:
    """`auto` is the native kernel on a CPU where it was built, and torch anywhere else. A kernel is returned as is.

    The variable DGCN_ISA (avx512, avx2 or portable) overrides the native kernel's choice of instruction set.
    """
    if not isinstance(name, str):
        return name
    device = torch.device(device)
    if name not in KERNELS:
        raise UsageError(f"unknown kernel {name!r}; choose one of {', '.join(KERNELS)}")
    if name in ("torch-sparse", "torch-scatter"):
        return _extension_kernel(name, device)
    if name == "native" and device.type != "cpu":
        raise UsageError(f"the native kernel runs on the CPU, not on {device.type}; choose the torch kernel")
    if name == "torch" or device.type != "cpu":
        return TorchKernel(device)
    try:
        return NativeKernel(load_library(), os.environ.get("DGCN_ISA"))
    except NativeUnavailableError as error:
        if name == "native":
            raise UsageError(f"the native kernel is unavailable: {error}") from error
        return TorchKernel(device, description=f"torch on cpu, slower than the native kernel ({error})")


def _extension_kernel(name: str, device: torch.device) -> Kernel:
    try:
        importlib.import_module(name.replace("-", "_"))
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the {name} kernel cannot be loaded ({reason}); install dgcn[sparse]") from error
    return TorchKernel(device, name, product=TorchSparseProduct if name == "torch-sparse" else TorchScatterProduct)
