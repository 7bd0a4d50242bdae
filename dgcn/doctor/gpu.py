"""What a rank's GPU is, and what the libraries can do with it."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

from dgcn._util.units import readable_memory
from dgcn.errors import UsageError
from dgcn.kernels import make_kernel
from dgcn.launch import LaunchOptions
from dgcn.launch.devices import usable_gpus
from dgcn.launch.mpi_runtime import mpi_is_cuda_aware

_MPI = {True: "MPI is CUDA-aware", False: "MPI is not CUDA-aware", None: "MPI not started (try --backend mpi)"}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: str
    capability: str
    triton: str
    """The outcome of the Triton kernel's start-up check."""
    libraries: str
    visible: list[str]
    """The UUIDs of all GPUs that the rank sees."""


def examine_gpu(device: torch.device) -> Gpu:
    torch.cuda.set_device(device)  # each thread has its own
    properties, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    try:
        triton = make_kernel("triton", device).description
    except UsageError as error:
        triton = str(error)
    nccl = f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if dist.is_nccl_available() else "no NCCL"
    compiler = f"Triton {sys.modules['triton'].__version__}" if "triton" in sys.modules else "no Triton"
    return Gpu(
        name=properties.name,
        memory=f"{readable_memory(total)}, {readable_memory(free)} free",
        capability=f"{properties.major}.{properties.minor}",
        triton=triton,
        libraries=f"CUDA {torch.version.cuda}, {nccl}, {compiler}, {_MPI[mpi_is_cuda_aware()]}",
        visible=list(usable_gpus(LaunchOptions())),
    )
