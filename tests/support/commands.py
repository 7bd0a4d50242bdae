"""Training runs for tests: inside the worker pool, which is cheap, or as a real command."""

import json
import subprocess
import sys
from pathlib import Path

from dgcn.train.config import parse_config
from dgcn.train.job import train


def train_on(ranks, size, out, *flags):
    """Train on `size` of the pool's ranks, and return the summary."""
    return ranks.run(size, _train, [*map(str, flags), "--out", str(out), "--quiet"])[0]


def _train(world, argv):
    return train(world, parse_config(argv)).summary


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_losses(run):
    return [line["loss"] for line in read_metrics(run)]


def run_module(module, *flags, deadline=120, **options):
    """`python -m module flags`, with its output captured as text."""
    command = [sys.executable, "-m", module, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=deadline, **options)
