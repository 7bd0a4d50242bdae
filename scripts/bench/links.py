"""Epoch time over slow links: by schedule at fixed rates, and the share that overlap hides at a balanced rate.

All ranks share one loopback link in a private namespace, which is shaped only while epochs are timed. Communication is
the exchange and reduction phases of a run without overlap, and computation is its other phases. At the balanced rate,
an epoch's bytes take as long as its computation.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import fmean, median

import torch

from dgcn._util.units import readable_bytes, readable_seconds
from dgcn.comm import Communicator, gather_json
from dgcn.grid import Grid
from dgcn.launch import LaunchOptions, run_command
from dgcn.layout import GridShape
from dgcn.partition import open_store
from dgcn.train.config import parse_config
from dgcn.train.loop import rehearse
from dgcn.train.schedules import make_learner
from dgcn.train.updates import Updater
from scripts.bench import network
from scripts.bench.common import print_table

RATES = {"1 Gbit/s": 1e9, "100 Mbit/s": 1e8}
SCHEDULES = {
    "`classic`": "--schedule classic",
    "`stationary`, no overlap": "--no-overlap",
    "with overlap": "--overlap",
    "with overlap and 4 bits": "--activation-bits 4",
}


class Training:
    """The trainer's own step, timed on every rank."""

    def __init__(self, grid: Grid, store: str, flags: str) -> None:
        config = parse_config(["--graph", store, *flags.split()])
        self._grid, self._learner = grid, make_learner(grid, open_store(store), config)
        rehearse(self._learner, grid)
        self._updater = Updater(self._learner.model, grid.world, config.updates, 0, grid.timer)
        self.losses: list[float] = []

    def epoch(self) -> dict[str, float]:
        world, timer = self._grid.world, self._grid.timer
        world.barrier()
        timer.enabled, sent, start = True, world.traffic.total, time.perf_counter()
        self._learner.begin_epoch(len(self.losses) + 1)
        self.losses.append(self._updater.step(self._learner.loss()).item())
        seconds, timer.enabled = time.perf_counter() - start, False
        phases = {name: phase.seconds for name, phase in timer.collect().items()}
        talking = sum(spent for name, spent in phases.items() if name.endswith(("exchange", "reduction")))
        sparse = sum(spent for name, spent in phases.items() if name.endswith("sparse product"))
        reports = gather_json(world, [seconds, seconds - talking, sparse, talking, world.traffic.total - sent])
        totals = zip((max, fmean, fmean, fmean, sum), zip(*reports, strict=True), strict=True)
        names = ("seconds", "computation", "sparse", "communication", "bytes")
        return {name: combine(values) for name, (combine, values) in zip(names, totals, strict=True)}


def medians(epochs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(epoch[name] for epoch in epochs) for name in epochs[0]}


def shape_link(world: Communicator, bits_per_second: float | None) -> None:
    world.barrier()
    if world.rank == 0:
        queue = f"tbf rate {bits_per_second:.0f}bit burst 128k limit 64m" if bits_per_second else "noqueue"
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run(f"tc qdisc replace dev lo root {queue}".split(), check=True, env={"PATH": path})
    world.barrier()


def by_schedule(world: Communicator, options: argparse.Namespace) -> Iterator[list[str]]:
    grid = Grid(world, options.grids[0])
    for label, flags in SCHEDULES.items():
        training, cells = Training(grid, options.store, f"--hidden 16 {flags}"), []
        for rate in RATES.values():
            shape_link(world, rate)
            typical = medians([training.epoch() for _ in range(1 if "classic" in flags else options.epochs)])
            cells.append(readable_seconds(typical["seconds"]))
        shape_link(world, None)
        yield [label, readable_bytes(typical["bytes"]), *cells]


def hidden_shares(world: Communicator, options: argparse.Namespace) -> Iterator[list[str]]:
    for grid in (Grid(world, shape) for shape in options.grids):
        for model in options.models:
            flags = "--layers {} --hidden {}".format(*model.split("x"))
            pair = [Training(grid, options.store, f"{flags} {switch}") for switch in ("--no-overlap", "--overlap")]
            unshaped, _ = alternate(pair, 5)
            rate = 8 * unshaped["bytes"] / unshaped["computation"]
            shape_link(world, rate)
            serial, overlapped = alternate(pair, options.epochs)
            shape_link(world, None)
            halves = serial["computation"], serial["communication"]
            gap = (torch.tensor(pair[0].losses) - torch.tensor(pair[1].losses)).abs().max()
            yield [
                *(text.replace("x", "×") for text in (str(grid.shape), model)),
                f"{rate / 1e9:.1f} Gbit/s",
                f"{readable_seconds(serial['computation'])} ({serial['sparse'] / serial['computation']:.0%} sparse)",
                *map(readable_seconds, (serial["communication"], serial["seconds"], overlapped["seconds"])),
                f"{(serial['seconds'] - overlapped['seconds']) / min(halves):.0%}",
                f"{gap:.0e}" if gap else "0",
            ]


def alternate(trainings: list[Training], epochs: int) -> list[dict[str, float]]:
    rounds = [[training.epoch() for training in trainings] for _ in range(epochs)]
    return [medians(list(column)) for column in zip(*rounds, strict=True)]


TABLES = {
    "schedules": (["Schedule", "Bytes", *RATES], by_schedule),
    "overlap": (
        ["Grid", "Model", "Link", "Computation", "Communication", "No overlap", "Overlap", "Hidden", "Loss gap"],
        hidden_shares,
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("store")
    parser.add_argument("--grids", nargs="+", default=["2x2"], help="of one size; schedules takes the first")
    parser.add_argument("--models", nargs="+", default=["2x16", "2x256", "3x64"], metavar="LAYERSxHIDDEN")
    parser.add_argument("--epochs", type=int, default=11, help="classic runs only one")
    parser.add_argument("--inside", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    namespace = os.stat("/proc/self/ns/net").st_ino if sys.platform == "linux" else 0
    if options.inside in (None, namespace):  # never shape the link of the namespace that the command was started in
        if reason := network.unavailable("1gbit"):
            sys.exit(reason)
        again = [sys.executable, "-m", "scripts.bench.links", *sys.argv[1:], "--inside", str(namespace)]
        return subprocess.run(network.isolated(again)).returncode

    def body(world: Communicator) -> int:
        header, measure = TABLES[options.table]
        rows = list(measure(world, options))
        if world.rank == 0:
            print_table(header, rows)
        return 0

    ranks = GridShape.parse(options.grids[0]).size
    return run_command("scripts.bench.links", sys.argv[1:], LaunchOptions(nproc=ranks, timeout=120), body)


if __name__ == "__main__":
    sys.exit(main())
