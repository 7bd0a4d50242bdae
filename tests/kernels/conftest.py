"""Each test that takes `backend` runs on every back end, instruction set and device that is present."""

import copy
import ctypes
import functools
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from dgcn.kernels import make_kernel
from dgcn.kernels.native_kernel import NativeKernel
from dgcn.kernels.native_library import (
    INSTRUCTION_SETS,
    NativeUnavailableError,
    load_library,
    supported_instruction_sets,
)

TORCH_KERNELS = ("torch", "torch-sparse", "torch-scatter")
NATIVE = [f"native/{name}" for name in INSTRUCTION_SETS]
ON_CUDA = [pytest.param(f"{name}/cuda", marks=pytest.mark.gpu) for name in TORCH_KERNELS]
TRITON = ["triton/cpu", pytest.param("triton/cuda", marks=pytest.mark.gpu)]


@functools.cache
def kernel_named(label):
    name, variant = label.split("/")
    if name == "native":
        try:
            library = load_library()
        except NativeUnavailableError as error:
            pytest.skip(f"no native kernel: {error}")
        if variant not in supported_instruction_sets(library):
            pytest.skip(f"this processor has no {variant}")
        return NativeKernel(library, variant)
    if variant == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if importlib.util.find_spec(name.replace("-", "_")) is None:
        pytest.skip(f"{name} is not installed")
    if name == "triton":  # not from make_kernel, which would hide a fault by falling back
        from dgcn.kernels.triton.kernel import TritonKernel

        if variant == "cpu" and torch.cuda.is_available():
            pytest.skip("a process either compiles Triton or interprets it")
        return TritonKernel(torch.device(variant))
    return make_kernel(name, variant)


@pytest.fixture(scope="session", params=[*NATIVE, *(f"{name}/cpu" for name in TORCH_KERNELS), *ON_CUDA, *TRITON])
def backend(request):
    return kernel_named(request.param)


@pytest.fixture(scope="session", params=[*NATIVE, "torch/cpu", ON_CUDA[0], *TRITON])
def kernel(request):
    """For all but the sparse product, in which alone the torch back ends differ."""
    return kernel_named(request.param)


@pytest.fixture(scope="session", params=NATIVE)
def native(request):
    return kernel_named(request.param)


@pytest.fixture(scope="session", params=["avx512-bf16", "emulated"])
def paired(request, tmp_path_factory):
    """A kernel whose dense products take two bfloat16 at a time. Few processors can, so there is an emulation too."""
    if request.param != "emulated":
        return kernel_named(f"native/{request.param}")
    kernel, compiler = copy.copy(kernel_named("native/portable")), shutil.which("c++")
    if compiler is None:
        pytest.skip("no C++ compiler")
    here, built = Path(__file__).parent, tmp_path_factory.mktemp("pairs") / "pairs.so"
    sources = here.parents[1] / "kernels"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-I", sources, "-o", built]
    subprocess.run([compiler, *flags, here / "emulated_pairs.cpp"], check=True, timeout=300)
    kernel._library = ctypes.CDLL(built)
    return kernel


@pytest.fixture(scope="session", params=TRITON)
def triton_kernel(request):
    return kernel_named(request.param)


@pytest.fixture(scope="session")
def twin():
    return make_kernel("torch")


@pytest.fixture(autouse=True)
def single_thread():
    """Small cases gain nothing from threads. Tests of threading ask for them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
