"""The parser of `dgcn train`."""

from __future__ import annotations

import argparse
from typing import Any

from dgcn._util.flags import command_parser
from dgcn._util.stdout import say
from dgcn.config.cagnet import add_cagnet_arguments
from dgcn.config.settings import training_flags
from dgcn.launch import Parser


class _ListReducers(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from dgcn.reducers.spec import describe_reducers

        say(describe_reducers())
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    about = "Train on a whole graph, in one process or under mpirun, srun, torchrun or --nproc."
    parser = command_parser(Parser, "train", "--graph NAME|PATH [options]", about, training_flags())
    parser.add_argument("--config", metavar="FILE", help="flags as JSON or TOML, or a run to repeat; flags win")
    listing = "print every reducer with its options, and exit"
    parser.add_argument("--list-reducers", action=_ListReducers, nargs=0, default=argparse.SUPPRESS, help=listing)
    add_cagnet_arguments(parser)
    return parser
