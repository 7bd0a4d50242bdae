"""Compiles the Triton kernel's variants for GPUs that need not be present, and inspects the machine code.

    python -m scripts.compile_kernels [--quick] [--capability 80 90]

The variants are those of the start-up check and of training steps with the benchmark's widths. It fails on a spill,
an atomic, too much shared memory, a gather without 16-byte loads, and a product that misses the tensor cores.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from unittest.mock import Mock, patch

import torch

from dgcn._util.choices import QUANTISED_BITS
from dgcn.kernels import Block, DropoutMask, Epilogue, Kernel, Norm, Scales
from dgcn.kernels.self_check import neighbour_results, results
from scripts.bench.common import print_table

MOST_SHARED_BYTES = 99 * 2**10
"""What a program can have on the smallest devices from compute capability 8 on."""
RECIPES = ((602, 256, 41), (602, 16, 41), (100, 128, 128, 47), (128, 256, 256, 40), (1433, 16, 7))
"""The widths of the layers for Reddit, ogbn-products, ogbn-arxiv and Cora."""
HEADS = ((1, 7), (1, 41), (4, 64), (8, 64), (4, 256), (1, 512))
"""Of attention layers, with the width of all together."""
GATHERS = ("_sum_rows", "_sum_pieces", "_attend", "_attend_backward", "_maximum", "_sum_ties")
PRODUCTS = ("_multiply", "_linear", "_weight_gradient")


@dataclass(frozen=True)
class Variant:
    name: str
    constants: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    code: str
    ptx: str

    def faults(self) -> Iterator[str]:
        if self.spilled_bytes:
            yield f"spills {self.spilled_bytes} bytes"
        if self.shared_bytes > MOST_SHARED_BYTES:
            yield f"needs {self.shared_bytes} bytes of shared memory"
        if re.search(r"\b(ATOM[GS]?|RED|REDG)\.", self.code):
            yield "uses atomics"
        if self.name in GATHERS and not re.search(r"LDG\.E\.128", first_loop(self.code)):
            yield "gathers without 16-byte loads"
        if self.name in PRODUCTS and not re.search(r"\bHG?MMA\.", self.code):
            yield "does not use the tensor cores"
        if "quantise" in self.name and re.search(r"\.ftz|fma\.|div\.(full|approx)", self.ptx):
            yield "rounds otherwise than torch"


def first_loop(code: str) -> str:
    """The instructions from the target of the first backward branch up to that branch."""
    for branch in re.finditer(r"/\*([0-9a-f]{4,})\*/[^;]*\bBRA\b[^;]*0x([0-9a-f]+)", code):
        if (target := int(branch[2], 16)) < int(branch[1], 16):
            return code[code.index(f"/*{target:04x}*/") : branch.end()]
    return ""


def inspect(compiled: Any) -> Variant:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name
        code = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", code)[0])
    names, source = compiled.src.fn.arg_names, compiled.src
    constants = [f"{names[path[0]]}={value}" for path, value in source.constants.items() if len(path) == 1]
    constants += {kind for kind in source.signature.values() if kind == "*bf16"}
    shared, ptx = compiled.metadata.shared, compiled.asm["ptx"]
    return Variant(compiled.name, " ".join(constants), registers, stack, shared, code, ptx)


def compile_for(capability: int, work: Any) -> list[Variant]:
    """The variants that `work()` would launch. None of them runs."""
    import triton
    from triton.backends.compiler import GPUTarget

    from dgcn.kernels.triton.launcher import Launcher

    compiled = {}

    def compile_only(_: Launcher, function: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        kernel = function.warmup(*arguments, grid=grid, **named)
        compiled[kernel.hash] = kernel

    # Triton keeps a compiler for each device number.
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(Mock(get_current_device=lambda: capability, get_current_target=lambda: target))
    with patch.object(Launcher, "__call__", compile_only):
        work()
    return list(map(inspect, compiled.values()))


def launch_steps(kernel: Kernel, dtype: torch.dtype) -> None:
    """Each layer of each recipe, forward and backward, on either side of its sparse product and across ranks."""
    count, key = 512, torch.tensor(0)
    index, scale = torch.arange(count), torch.ones(count)
    lengths = torch.full((count,), 64).index_fill_(0, index[:1], 4096)  # with tiles, and a long row
    offsets = torch.cat([index[:1], lengths.cumsum(0)])
    columns = (torch.arange(int(offsets[-1])) % 64).int()
    tiled, weighted = (kernel.prepare(Block(offsets, columns, v, count)) for v in (None, columns.float()))
    scattered = kernel.wrap(Block(offsets, columns, None, count))

    def matrix(width: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return kernel.empty(count, width, dtype)

    def epilogues(width: int) -> list[Epilogue]:
        forward = Epilogue(torch.ones(width), True, DropoutMask(0.5, key, index))
        return [Epilogue(), forward, forward.backward(matrix(width)), replace(forward, addend=matrix(width))]

    for width in sorted({width for recipe in RECIPES for width in recipe[1:]}):
        x, out = matrix(width), matrix(width, torch.float32)
        for epilogue in epilogues(width):
            for product in (tiled, scattered, weighted):
                product.multiply(x, out, Scales(scale, scale, scale, index), epilogue, add=product is scattered)
            kernel.activate(x, x, epilogue)
        kernel.add_rows(out, index, kernel.take_rows(x, index, scale), scale)
        activation, vectors = Epilogue(None, True, DropoutMask(0.5, key, index)), torch.ones(2, width)
        for moments in (None, vectors):
            kernel.normalise(x, norm := Norm(*vectors, 1e-5, moments), activation)
            kernel.norm_gradients(x, x, norm, activation)
            kernel.norm_gradients(x, x, norm, activation, x, moments, x)
        kernel.cross_entropy(x, index, 1.0)
        kernel.sample(Block(offsets, columns, None, count), out, out)
        for bits in QUANTISED_BITS:
            kernel.dequantise_rows(kernel.quantise_rows(x, bits, key), width, bits)
    for recipe in RECIPES:
        tiled.multiply(matrix(recipe[0]), matrix(recipe[0], torch.float32), Scales(scale, scale, scale))
        for layer, (inputs, outputs) in enumerate(pairwise(recipe)):
            weight = torch.ones(outputs, inputs)
            kernel.weight_gradient(matrix(outputs), matrix(inputs))
            for epilogue in (*epilogues(outputs)[:2], epilogues(outputs)[3]):
                kernel.linear(matrix(inputs), weight, epilogue)
            for epilogue in epilogues(inputs)[::2] if layer else ():
                kernel.linear(matrix(outputs), weight.t(), epilogue)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--quick", action="store_true", help="only the start-up check's variants, in float32")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    from dgcn.kernels.triton.kernel import TritonKernel

    kernel = TritonKernel(torch.device("cpu"))

    def work() -> None:
        for dtype in [torch.float32] if options.quick else [torch.float32, torch.bfloat16]:
            list(results(kernel, dtype))
            if not options.quick:
                launch_steps(kernel, dtype)
        for sizes in [(), *(() if options.quick else HEADS)]:
            list(neighbour_results(kernel.on_neighbours, kernel.device, *sizes))

    rows, faults = [], []
    for capability in options.capability:
        by_name = defaultdict(list)
        for variant in compile_for(capability, work):
            by_name[variant.name].append(variant)
            faults += (f"sm_{capability} {variant.name} {fault}: {variant.constants}" for fault in variant.faults())
        for name, variants in by_name.items():
            registers, shared = max(v.registers for v in variants), max(v.shared_bytes for v in variants)
            rows.append((f"sm_{capability}", name, len(variants), registers, shared))
    print(f"{kernel.description.partition(' on ')[0]}: {sum(row[2] for row in rows)} variants, {len(faults)} faults\n")
    print_table(("Target", "Function", "Variants", "Most registers", "Most shared bytes"), rows)
    print(*faults, sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
