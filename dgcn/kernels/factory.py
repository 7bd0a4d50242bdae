"""Chooses a back end."""

from __future__ import annotations

import importlib

import torch

from dgcn.errors import UsageError
from dgcn.kernels.base import Kernel
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_products import TorchScatterProduct, TorchSparseProduct

KERNEL_NAMES = ("auto", "native", "torch", "torch-sparse", "torch-scatter")


def make_kernel(name: str = "auto", device: torch.device | str = "cpu") -> Kernel:
    """`auto` is the native kernel on a CPU where it was built, and torch anywhere else."""
    device = torch.device(device)
    if name not in KERNEL_NAMES:
        raise UsageError(f"unknown kernel {name!r}; choose one of {', '.join(KERNEL_NAMES)}")
    if name in ("torch-sparse", "torch-scatter"):
        return _extension_kernel(name, device)
    return TorchKernel(device)


def _extension_kernel(name: str, device: torch.device) -> Kernel:
    try:
        importlib.import_module(name.replace("-", "_"))
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the {name} kernel cannot be loaded ({reason}); install dgcn[sparse]") from error
    return TorchKernel(device, name, product=TorchSparseProduct if name == "torch-sparse" else TorchScatterProduct)
