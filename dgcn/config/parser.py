"""The parser of `dgcn train`."""

from __future__ import annotations

import argparse

from dgcn.config.cagnet import add_cagnet_arguments
from dgcn.config.model import add_model_arguments
from dgcn.config.run import add_run_arguments
from dgcn.config.updates import add_update_arguments
from dgcn.launch import Parser
from dgcn.launch.options import add_launch_arguments
from dgcn.partition.request import add_graph_arguments


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dgcn train",
        usage="%(prog)s --graph NAME|PATH [options]",
        description="Train on a whole graph, in one process or under mpirun, srun, torchrun or --nproc.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="flags as JSON or TOML, or a run to repeat; flags win")
    for add in (
        add_graph_arguments,
        add_model_arguments,
        add_update_arguments,
        add_run_arguments,
        add_launch_arguments,
        add_cagnet_arguments,
    ):
        add(parser)
    return parser
