"""The kernel's products against torch's, with the floor beside each.

    python -m scripts.bench.kernel --graphs data/Reddit data/products
    python -m scripts.bench.kernel --dense

Both sides multiply the same normalised adjacency, in the file's vertex order, into an existing result, and take turns.
"""

import argparse
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import scipy.sparse as sp
import torch
from torch import Tensor

from dgcn._util.choices import KERNELS
from dgcn.kernels import Block, DropoutMask, Epilogue, Kernel, Scales, make_kernel
from dgcn.partition import GraphRequest, ensure_store
from scripts.bench.common import print_table
from scripts.bench.epoch_floor import Scatter
from scripts.bench.floors import Machine, measure_machine, print_machine

TOLERANCE = 1e-4
DENSE_ROWS = 232_965
DENSE_SHAPES = ((602, 256), (256, 256), (256, 41), (602, 16))
_LEAST_TURN_SECONDS = 0.005


def best_times(calls: list[Callable[[], object]], budget: float) -> list[float]:
    """Each call's best time over at least two turns. A turn repeats a quick call, to outlast the clock's grain."""
    best, turns, start = [math.inf] * len(calls), 0, time.perf_counter()
    while turns < 2 or time.perf_counter() - start < budget:
        for position, call in enumerate(calls):
            count, begin = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - begin) < _LEAST_TURN_SECONDS or not count:
                call()
                count += 1
            best[position] = min(best[position], elapsed / count)
        turns += 1
    return best


def check_agreement(ours: Tensor, theirs: Tensor, what: str) -> None:
    if not (ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max():
        raise SystemExit(f"{what}: the kernel's result differs from torch's")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def read_in_file_order(graph: str, root: str, kernel: Kernel) -> tuple[Block, Tensor]:
    """The edges without weights, and the vertices' communities."""
    path = Path(graph)
    source = {"edges" if path.suffix in (".txt", ".ungraph", ".csv") else "graph": graph}
    store = ensure_store(GraphRequest(**source, root=root, ignore_weights=path.is_file()))
    size = store.facts.num_vertices
    edges, vertices = store.read_edges(0, size), store.read_vertices(0, size)
    origins = torch.from_numpy(vertices.origins)
    block = Block(torch.from_numpy(edges.offsets), torch.from_numpy(edges.columns), None, size)
    del edges
    block = kernel.select(block, origins.argsort(), origins.int(), size)
    for _ in range(2):  # sorts each row's columns
        block = kernel.transpose(block)
    return block, torch.from_numpy(vertices.communities)[origins.argsort()]


def sparse_rows(graph: str, kernel: Kernel, machine: Machine, args: argparse.Namespace) -> Iterator[list[object]]:
    block, keys = read_in_file_order(graph, args.root, kernel)
    size, lengths = block.num_rows, block.offsets.diff()
    scale = lengths.clamp(min=1).float().rsqrt()
    values = scale.index_select(0, block.columns).mul_(torch.from_numpy(scale.numpy().repeat(lengths.numpy())))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        matrix = torch.sparse_csr_tensor(block.offsets.int(), block.columns, values, (size, size))
    start = time.perf_counter()
    product = kernel.prepare(block, keys, keys)
    preparing = time.perf_counter() - start
    communities = keys.unique(return_inverse=True)[1].int().numpy()
    pattern = sp.csr_matrix((values.numpy(), block.columns.numpy(), block.offsets.numpy()), (size, size))
    scatter = Scatter.of(pattern, communities, communities)

    def compare(width: int) -> list[object]:
        x, out = kernel.empty(size, width).uniform_(-1, 1), kernel.empty(size, width).zero_()
        calls = [
            lambda: product.multiply(x, out, Scales(scale, scale)),
            lambda: torch.mm(matrix, x, out=out),
        ]
        ours, theirs = best_times(calls, args.seconds)
        sample = out[:: size // 10_000 + 1]
        expected = sample.clone()
        sample.fill_(math.nan)
        calls[0]()
        check_agreement(sample, expected, f"{graph} at width {width}")
        floor = scatter.seconds(width, machine)
        return [width, *map(milliseconds, (theirs, ours)), f"{theirs / ours:.1f}×", milliseconds(floor)]

    for position, width in enumerate(args.widths):
        first = [Path(graph).stem, f"{block.num_entries:,}", milliseconds(preparing)]
        yield [*(first if position == 0 else [""] * 3), *compare(width)]


def dense_rows(inputs: int, outputs: int, kernel: Kernel, machine: Machine, budget: float) -> Iterator[list[object]]:
    x, gradient = (kernel.empty(DENSE_ROWS, width).uniform_(-1, 1) for width in (inputs, outputs))
    weight, bias, out = torch.randn(outputs, inputs), torch.randn(outputs), kernel.empty(DENSE_ROWS, outputs).zero_()
    plain, fused = Epilogue(bias), Epilogue(bias, True, DropoutMask(0.5, torch.tensor(0), torch.arange(DENSE_ROWS)))
    rectified = x.relu()
    pairs = {
        "x·Wᵀ + b": (lambda: kernel.linear(x, weight, plain), lambda: torch.addmm(bias, x, weight.t(), out=out)),
        "with ReLU and dropout": (lambda: kernel.linear(x, weight, fused), None),
        "gᵀ·x": (lambda: kernel.weight_gradient(gradient, x), lambda: gradient.t() @ x),
        "x·Wᵀ + b, x half zeros": (lambda: kernel.linear(rectified, weight, plain), None),
        "gᵀ·x, x half zeros": (lambda: kernel.weight_gradient(gradient, rectified), None),
    }
    floor = milliseconds(machine.dense_seconds(DENSE_ROWS, inputs, outputs))
    for name, (ours, theirs) in pairs.items():
        if theirs is None:
            yield ["", name, "", milliseconds(best_times([ours], budget)[0]), "", floor]
            continue
        check_agreement(ours()[:1000], theirs()[:1000], name)
        fast, slow = best_times([ours, theirs], budget)
        yield [f"{inputs} → {outputs}", name, milliseconds(slow), milliseconds(fast), f"{slow / fast:.1f}×", floor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", nargs="+", default=[], help="anything that --graph takes, or edge lists")
    parser.add_argument("--root", default="data")
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 41, 256])
    parser.add_argument("--dense", action="store_true", help="time the tall dense products")
    parser.add_argument("--kernel", choices=KERNELS, default="native")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time spent on a row of the table")
    args = parser.parse_args()
    if not (args.graphs or args.dense):
        parser.error("give --graphs, --dense or both")

    torch.set_num_threads(args.threads)
    kernel, machine = make_kernel(args.kernel), measure_machine(args.threads)
    print(f"{kernel.description}, {args.threads} threads, torch {torch.__version__}; times in milliseconds\n")
    print_machine(machine)
    if args.graphs:
        rows = (row for graph in args.graphs for row in sparse_rows(graph, kernel, machine, args))
        print_table(["Graph", "Entries", "Preparing", "Width", "torch CSR", "dgcn", "Speed-up", "Floor"], rows)
    if args.dense:
        rows = (row for shape in DENSE_SHAPES for row in dense_rows(*shape, kernel, machine, args.seconds))
        print_table([f"{DENSE_ROWS:,} rows", "Product", "torch", "dgcn", "Speed-up", "Floor"], rows)


if __name__ == "__main__":
    main()
