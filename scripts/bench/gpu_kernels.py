"""The Triton kernel's block sizes on a GPU, one change at a time, beside cuSPARSE and cuBLAS. The graphs are synthetic.

    python -m scripts.bench.gpu_kernels [--seconds 120]
    python -m scripts.bench.gpu_kernels --dry        a tiny case under Triton's interpreter, whose times mean nothing

Each time stands beside its error against float64. A change that wins on all the cases belongs in `Tuning`.
"""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgcn.kernels import Block, DropoutMask, Epilogue, Kernel, make_kernel
from dgcn.kernels.triton.tuning import INTERPRETER_TUNING, Tuning
from scripts.bench.common import print_table
from scripts.bench.standin import SHAPES, sample_edges_on

GATHERS = {"gather_warps": (1, 4), "gather_bytes": (128, 512), "gather_unroll": (4,), "longest_row": (1024,)}
TILES = {
    "tiled_share": (1.0,),
    "tile_density": (1 / 128, 1 / 32),
    "tile_rows": (64, 256),
    "tile_columns": (128,),
    "tile_stages": (3, 7),
}
LINEAR = {"linear_block": ((128, 128, 32), (64, 128, 32), (64, 64, 32), (128, 64, 64)), "dense_stages": (2, 4)}
GRADIENT = {"gradient_block": ((128, 128, 32), (64, 64, 32), (128, 64, 64)), "gradient_programs": (264, 1056)}
TOLERANCE = 1e-5

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    expected: Tensor
    call_on: Callable[[Kernel], Call]
    """Does the set-up, and returns what is timed."""
    changes: dict[str, tuple[Any, ...]]


def sparse_case(shape: str, width: int, scale: float, device: torch.device, changes: dict[str, Any]) -> Case:
    """The classes stand in for the store's communities."""
    vertices, entries, _, classes, _, _, homophily = SHAPES[shape]
    vertices, rng = int(vertices * scale), np.random.default_rng(0)
    labels = np.sort(rng.choice(classes, vertices, p=(shares := rng.lognormal(0, 0.7, classes)) / shares.sum()))
    matrix, order = sample_edges_on(str(device), labels, min(int(entries * scale), vertices**2 // 20), homophily, rng)
    offsets, columns, keys = (torch.from_numpy(a).to(device) for a in (matrix.indptr, matrix.indices, labels[order]))
    block, x = Block(offsets.long(), columns, None, vertices), torch.randn(vertices, width, device=device).relu()
    ones = torch.ones_like(columns, dtype=torch.float64)
    expected = torch.sparse_csr_tensor(offsets, columns, ones, matrix.shape, check_invariants=False) @ x.double()

    def call_on(kernel: Kernel) -> Call:
        product, out = kernel.prepare(block, keys.int(), keys.int()), torch.empty_like(x)
        return lambda: product.multiply(x, out) or out

    return Case(f"{shape}-shaped, width {width}", expected, call_on, changes)


def dense_case(is_gradient: bool, inputs: int, outputs: int, scale: float, device: torch.device) -> Case:
    inputs, outputs = (inputs, outputs) if scale == 1 else (inputs // 16, outputs // 16)
    rows, size = int(SHAPES["reddit"][0] * scale), f"{inputs}×{outputs}"
    x, gradient, weight = (torch.randn(s, device=device) for s in ((rows, inputs), (rows, outputs), (outputs, inputs)))
    if is_gradient:
        expected = gradient.double().t() @ x.double()
        return Case(f"weight gradient, {size}", expected, lambda k: partial(k.weight_gradient, gradient, x), GRADIENT)
    mask = DropoutMask(0.5, torch.tensor(1, device=device), torch.arange(rows, device=device))
    epilogue, expected = Epilogue(weight[:, 0].clone(), True, mask), x.double() @ weight.double().t()
    make_kernel("torch", device).activate(expected, expected, epilogue)
    return Case(f"layer with dropout, {size}", expected, lambda k: partial(k.linear, x, weight, epilogue), LINEAR)


def cases(scale: float, device: torch.device) -> Iterator[Case]:
    """Those that weigh most in an epoch come first."""
    yield sparse_case("reddit", 41, scale, device, TILES | GATHERS)
    for inputs, outputs in ((602, 256), (128, 128), (256, 41)):
        yield dense_case(False, inputs, outputs, scale, device)
        yield dense_case(True, inputs, outputs, scale, device)
        if inputs == 602:
            yield sparse_case("products", 128, scale, device, GATHERS)
    yield sparse_case("arxiv", 256, scale, device, GATHERS)
    yield sparse_case("reddit", 16, scale, device, TILES)


def milliseconds(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench

        return do_bench(call, warmup=5, rep=30, return_mode="median")
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def measure(case: Case, kernels: dict[str, Kernel], device: torch.device, faults: list[str]) -> Iterator[list[str]]:
    def checked(kernel: Kernel) -> tuple[Call | None, float | str]:
        try:
            call = case.call_on(kernel)
            return call, float((call() - case.expected).abs().max() / case.expected.abs().max())
        except Exception as error:  # a block may need more shared memory than the device has
            return None, repr(error)[:80]

    with ThreadPoolExecutor(8 if device.type == "cuda" else 1) as pool:  # compiles side by side
        calls = dict(zip(kernels, pool.map(checked, kernels.values()), strict=True))
    for name, (call, error) in calls.items():
        if name == "triton" and not (isinstance(error, float) and error <= TOLERANCE):
            faults.append(case.name)
        cells = [f"{milliseconds(call, device):.3f}", f"{error:.0e}"] if call else ["", str(error)]
        yield [case.name, name, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="after which no further case starts")
    parser.add_argument("--dry", action="store_true")
    options, faults = parser.parse_args(), list[str]()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    deadline = time.monotonic() + options.seconds
    device, scale, base = torch.device("cuda"), 1.0, Tuning()
    if options.dry:
        device, scale, base = torch.device("cpu"), 0.0002, INTERPRETER_TUNING
        os.environ["TRITON_INTERPRET"] = "1"
    from dgcn.kernels.triton.kernel import TritonKernel

    def rows() -> Iterator[list[str]]:
        for case in cases(scale, device):
            changes = [(name, value) for name, values in case.changes.items() for value in values]
            kernels: dict[str, Kernel] = {"torch": make_kernel("torch", device), "triton": TritonKernel(device, base)}
            for name, value in changes[:1] if options.dry else changes:
                kernels[f"{name}={value}"] = TritonKernel(device, replace(base, **{name: value}))
            yield from measure(case, kernels, device, faults)
            if time.monotonic() > deadline or (options.dry and case.changes is GRADIENT):
                return

    print_table(("Case", "Kernel, or change", "ms", "Error"), rows())
    if faults:
        raise SystemExit(f"with its default blocks, the triton kernel failed or was inexact on: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
