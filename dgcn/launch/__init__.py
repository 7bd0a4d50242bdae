"""From a launcher's processes to a connected world, and back out again. Importing this does not import torch."""

from dgcn.launch.command import Parser, fail_early, run_alone, run_command, run_job
from dgcn.launch.long_task import outside_timeout
from dgcn.launch.options import LaunchOptions
from dgcn.launch.signals import StopSignals
from dgcn.launch.world import connect

__all__ = [
    "LaunchOptions",
    "Parser",
    "StopSignals",
    "connect",
    "fail_early",
    "outside_timeout",
    "run_alone",
    "run_command",
    "run_job",
]
