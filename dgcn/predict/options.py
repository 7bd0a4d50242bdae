"""The flags of `dgcn predict`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dgcn._util.arguments import grid_or_auto, options_from
from dgcn._util.choices import KERNELS
from dgcn.errors import UsageError
from dgcn.launch import Parser
from dgcn.launch.options import LaunchOptions, add_launch_arguments
from dgcn.partition.request import GraphRequest, add_graph_arguments

FORMATS = (".csv", ".csv.gz", ".parquet", ".npy")


@dataclass(frozen=True)
class ResultOptions:
    run: str
    out: str
    output: str
    with_labels: bool
    csv_text: str
    overwrite: bool
    quiet: bool
    grid: str
    kernel: str

    @property
    def path(self) -> Path:
        return Path(self.out).expanduser()

    @property
    def format(self) -> str:
        for suffix in FORMATS:
            if self.out.lower().endswith(suffix):
                return suffix
        raise UsageError(f"--out must end in one of {', '.join(FORMATS)}, and {self.out!r} does not")


@dataclass(frozen=True)
class PredictConfig:
    result: ResultOptions
    data: GraphRequest
    launch: LaunchOptions


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dgcn predict",
        usage="%(prog)s --run RUN --out FILE [options]",
        description="Apply a trained run to its own graph, or to the one that --graph or --edges names, on any grid.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("predictions").add_argument
    add("--run", required=True, metavar="RUN", help="the folder of a training run")
    add("--out", required=True, metavar="FILE", help=f"ending in {', '.join(FORMATS)}")
    add(
        "--output",
        choices=["classes", "probabilities", "embeddings"],
        default="classes",
        help="what to write; classes are a regression's values, and embeddings the last hidden layer (%(default)s)",
    )
    add("--with-labels", action="store_true", help="add each vertex's true label and its split")
    add(
        "--csv-text",
        choices=["safe", "spreadsheet", "exact"],
        default="safe",
        help="safe puts ' before text that looks like a formula; spreadsheet also protects 007 and MAR1 (%(default)s)",
    )
    add("--overwrite", action="store_true", help="replace FILE even if it is not dgcn's own unchanged output")
    add("--quiet", action="store_true", help="print only warnings and errors")

    add = parser.add_argument_group("products").add_argument
    add("--grid", type=grid_or_auto, default="auto", metavar="RxC", help="the process grid (nearest to a square)")
    add("--kernel", choices=KERNELS, default="auto", help="the local products (%(default)s)")
    add_launch_arguments(parser)
    add_graph_arguments(parser)
    return parser


def parse_config(argv: Sequence[str]) -> PredictConfig:
    arguments = make_parser().parse_args(argv)
    result, data = options_from(ResultOptions, arguments), options_from(GraphRequest, arguments)
    if data.graph is not None or data.edges is not None:
        data.check()
    if result.format == ".npy" and result.with_labels:
        raise UsageError("an .npy file holds one array, so --with-labels needs .csv or .parquet")
    if result.csv_text == "spreadsheet" and not result.format.startswith(".csv"):
        raise UsageError("--csv-text spreadsheet is for a .csv or .csv.gz file")
    return PredictConfig(result, data, options_from(LaunchOptions, arguments))
