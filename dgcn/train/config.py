"""A run's whole configuration, from flags and from a file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from dgcn.arguments import options_from
from dgcn.launch import Parser
from dgcn.launch.options import LaunchOptions, add_launch_arguments
from dgcn.partition.request import GraphRequest, add_graph_arguments
from dgcn.train import cagnet
from dgcn.train.config_file import read_defaults
from dgcn.train.model_flags import ModelOptions, add_model_arguments
from dgcn.train.reducer_flags import UpdateOptions, add_update_arguments
from dgcn.train.run_flags import LoopOptions, OutputOptions, ProductOptions, add_run_arguments, check_run_options
from dgcn.train.schedules import refuse_flags

_ONE_OFF = ("out", "overwrite", "resume", "quiet")
_PATHS = ("graph", "root", "edges", "features", "labels", "splits", "init_from")


@dataclass(frozen=True)
class TrainConfig:
    data: GraphRequest
    launch: LaunchOptions
    model: ModelOptions
    updates: UpdateOptions
    product: ProductOptions
    loop: LoopOptions
    output: OutputOptions
    notes: tuple[str, ...] = ()
    """Remarks on how the command line was read."""
    download_only: bool = False

    def flags(self) -> dict[str, Any]:
        """Every setting, under its flag's name."""
        parts = (self.data, self.launch, self.model, self.updates, self.product, self.loop, self.output)
        return {name: value for part in parts for name, value in asdict(part).items()}

    def reproducible_flags(self) -> dict[str, Any]:
        """What `--config` needs to repeat this run from any folder."""
        flags = {name: value for name, value in self.flags().items() if name not in _ONE_OFF}
        for name in _PATHS:
            if isinstance(flags.get(name), str) and (name == "root" or self.data.is_path(flags[name])):
                flags[name] = os.path.abspath(os.path.expanduser(flags[name]))
        return flags


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dgcn train",
        usage="%(prog)s --graph NAME|PATH [options]",
        description="Train on a whole graph, in one process or under mpirun, srun, torchrun or --nproc.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="flags as JSON or TOML, such as RUN/config.json; flags win")
    for add in (
        add_graph_arguments,
        add_model_arguments,
        add_update_arguments,
        add_run_arguments,
        add_launch_arguments,
        cagnet.add_cagnet_arguments,
    ):
        add(parser)
    return parser


def parse_config(argv: Sequence[str]) -> TrainConfig:
    line = cagnet.translate(argv)
    parser = make_parser()
    arguments = parser.parse_args(line.arguments)
    if arguments.config is not None:
        parser.set_defaults(**read_defaults(arguments.config, parser))
        arguments = parser.parse_args(line.arguments)
    config = TrainConfig(
        GraphRequest.from_arguments(arguments),
        options_from(LaunchOptions, arguments),
        options_from(ModelOptions, arguments),
        options_from(UpdateOptions, arguments),
        options_from(ProductOptions, arguments),
        options_from(LoopOptions, arguments),
        options_from(OutputOptions, arguments),
        line.notes,
        line.download,
    )
    check_run_options(config.loop, config.output)
    refuse_flags(config)
    return config
