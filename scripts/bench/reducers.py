"""The reducers on one Gaussian 2048×2048 gradient, on gloo ranks in a private network namespace.

bytes   what each reducer reports, beside the loopback counter; fails if they disagree
rates   how fast each encodes and decodes
link    a backward pass of DistributedDataParallel on a shaped link, beside torch's own hooks
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from dgcn._util.units import readable_seconds
from dgcn.comm import Done
from dgcn.reducers import make_reducer, register_ddp_hook
from dgcn.reducers.presets import PRESETS
from scripts.bench import network
from scripts.bench.common import print_table

SHAPE = (2048, 2048)
TORCH_FP16, TORCH_POWERSGD = "torch's fp16 hook", "torch's PowerSGD hook"
ON_THE_LINK = ["dense", "fp16", TORCH_FP16, "qsgd-maxnorm:bits=4", "topk-ratio"]
ON_THE_LINK += ["powersgd:rank=1", TORCH_POWERSGD]
SLACK, SLACK_BYTES = 0.05, 2048
"""For TCP's headers: a share, and so much for each rank and collective."""

Rows = Iterator[list[str]]


def gradient() -> torch.Tensor:
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(dist.get_rank()))


def over_ranks(value: float, operation: dist.ReduceOp.RedOpType) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.item()


def on_loopback(action: Callable[[], object]) -> int:
    """The bytes of `action` on all ranks, and of the barriers around it."""
    dist.barrier()
    before = network.loopback_bytes()
    dist.barrier()
    action()
    dist.barrier()
    counted = network.loopback_bytes() - before
    dist.barrier()
    return counted


def count_bytes(specs: list[str]) -> Rows:
    inputs, disagreeing = {"weight": gradient()}, []
    barriers = min(on_loopback(lambda: None) for _ in range(9))
    for spec in specs:
        reducer = make_reducer(spec, timeout=600)
        reducer.reduce(inputs)  # the first step also compares names and shapes
        before = reducer.statistics()
        counted = on_loopback(partial(reducer.reduce, inputs)) - barriers
        sent, collectives = (reducer.statistics()[key] - before[key] for key in ("bytes_sent", "collectives"))
        reported = int(over_ranks(sent, dist.ReduceOp.SUM))
        used = abs(counted - reported) / (SLACK * reported + SLACK_BYTES * dist.get_world_size() * collectives)
        disagreeing += [spec] * (used > 1)
        yield [f"`{spec}`", f"{reported:,}", f"{counted:,}", f"{counted / reported - 1:+.1%}", f"{used:.0%}"]
    if disagreeing and dist.get_rank() == 0:
        sys.exit(f"the counter disagrees with {', '.join(disagreeing)}")


def coding_seconds(spec: str, steps: int) -> tuple[float, float]:
    """A step's work before its last collective, and after it. Time in collectives is left out."""
    reducer, inputs, marks, timings = make_reducer(spec, timeout=600), {"weight": gradient()}, [], []

    def timed(collective: Callable) -> Callable:
        def call(*arguments: object, **options: object) -> Done:
            marks.append(time.perf_counter())
            collective(*arguments, **options).wait()
            marks.append(time.perf_counter())
            return Done()

        return call

    for name in ("all_reduce", "all_to_all"):
        setattr(reducer.group, name, timed(getattr(reducer.group, name)))
    for _ in range(1 + steps):
        marks[:] = [time.perf_counter()]
        reducer.reduce(inputs)
        marks.append(time.perf_counter())
        *before, after = (stop - start for start, stop in zip(marks[::2], marks[1::2], strict=True))
        timings.append((sum(before), after))
    encoding, decoding = zip(*timings[1:], strict=True)
    return median(encoding), median(decoding)


def coding_rates(specs: list[str]) -> Rows:
    for spec in specs:
        times = [over_ranks(seconds, dist.ReduceOp.MAX) for seconds in coding_seconds(spec, steps=3)]
        yield [f"`{spec}`", *(f"{gradient().nbytes / 1e6 / t:,.0f}" if t > 1e-3 else "–" for t in times)]


class Weight(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(SHAPE))

    def forward(self) -> torch.Tensor:
        return self.weight.view(SHAPE)


def backward_seconds(spec: str) -> float:
    """The median of at least three steps and two seconds."""
    model, incoming = DistributedDataParallel(Weight(), init_sync=False), gradient()
    if spec == TORCH_FP16:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif spec == TORCH_POWERSGD:
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        register_ddp_hook(model, spec, timeout=600)

    def step() -> float:
        model.zero_grad()
        output = model()
        dist.barrier()
        start = time.perf_counter()
        output.backward(incoming)
        return over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX)

    for _ in range(3 if spec == TORCH_POWERSGD else 1):  # its first two steps are dense
        step()
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < 2:
        seconds.append(step())
    return median(seconds)


def link_times(specs: list[str]) -> Rows:
    first = None
    for spec in specs:
        seconds = backward_seconds(spec)
        first = first or seconds
        label = spec if spec.startswith("torch's") else f"`{spec}`"
        yield [label, readable_seconds(seconds), f"{first / seconds:.1f}×"]


TABLES = {
    "bytes": (["Reducer", "Reported", "Loopback", "Difference", "Allowance used"], count_bytes),
    "rates": (["Reducer", "Encode MB/s", "Decode MB/s"], coding_rates),
    "link": (["Reducer", "Step", "Against the first"], link_times),
}


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=options.ranks)
    header, measure = TABLES[options.table]
    rows = measure(options.reducers or (ON_THE_LINK if options.table == "link" else [each.name for each in PRESETS]))
    print_table(header, rows) if rank == 0 else list(rows)
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--ranks", type=int, default=2, help="at least 2")
    parser.add_argument("--reducers", nargs="+", metavar="SPEC")
    parser.add_argument("--rate", default="100mbit", help="of the link, in tc's units; none leaves it unshaped")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        with tempfile.TemporaryDirectory() as folder:
            fork, store = multiprocessing.get_context("fork"), f"{folder}/store"
            others = [
                fork.Process(target=run_rank, args=(rank, options, store), daemon=True)
                for rank in range(1, options.ranks)
            ]
            for process in others:
                process.start()
            run_rank(0, options, store)
            for process in others:
                process.join()
        return int(any(process.exitcode for process in others))
    rate = options.rate if options.table == "link" and options.rate != "none" else None
    if reason := network.unavailable(rate):
        sys.exit(reason)
    command = [sys.executable, "-m", "scripts.bench.reducers", *sys.argv[1:], "--inside"]
    return subprocess.run(network.isolated(command, rate), env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}).returncode


if __name__ == "__main__":
    sys.exit(main())
