"""The flags of `dgcn predict`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcn._util.arguments import Value, at_least, one_of, options_from
from dgcn._util.flags import Flag, command_parser, declared, flag
from dgcn.errors import UsageError
from dgcn.launch import LaunchOptions, Parser
from dgcn.partition.request import GraphRequest
from dgcn.trained.options import THRESHOLD, InferenceOptions

if TYPE_CHECKING:
    from torch import nn

FORMATS = (".csv", ".csv.gz", ".parquet", ".npy")
_OUTPUT, _TEXT = one_of("classes", "probabilities", "embeddings", "attention"), one_of("safe", "spreadsheet", "exact")


@dataclass(frozen=True, kw_only=True)
class ResultOptions(InferenceOptions):
    out: str = flag(MISSING, f"ending in {', '.join(FORMATS)}", Value("FILE"), group="predictions")
    output: str = flag(
        "classes",
        "classes are a regression's values, embeddings the last hidden layer, and attention has a row for each edge",
        _OUTPUT,
    )
    threshold: str | None = flag(
        None,
        "of two classes, predict the positive one from this probability, or validation's (the likelier)",
        THRESHOLD,
    )
    top_k: int | None = flag(
        None, "for links: each source's K best targets that it has no edge to", at_least(1, "K", below=10_000)
    )
    pairs: str | None = flag(
        None, "for links: score the pairs in this list, which is read as --edges is", Value("FILE")
    )
    parts: bool = flag(False, "make FILE.parquet a folder, in which each rank writes a range of the rows")
    with_labels: bool = flag(False, "add each vertex's true label and its split")
    csv_text: str = flag(
        "safe", "safe puts ' before text that looks like a formula; spreadsheet also protects 007 and MAR1", _TEXT
    )
    overwrite: bool = flag(False, "replace FILE even if it is not dgcn's own unchanged output")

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
    module: nn.Module | None = None
    """In place of `result.model`."""


def parse_config(argv: Sequence[str]) -> PredictConfig:
    about = "Apply a trained run to its own graph, or to the one that --graph or --edges names, on any grid."
    parser = command_parser(Parser, "predict", "--run RUN --out FILE [options]", about, all_flags())
    return make_config(vars(parser.parse_args(argv)))


def all_flags() -> dict[str, Flag]:
    return declared(ResultOptions, LaunchOptions, GraphRequest)


def make_config(arguments: Mapping[str, Any]) -> PredictConfig:
    result, data = options_from(ResultOptions, arguments), options_from(GraphRequest, arguments)
    if data.names_graph:
        data.check()
    if result.format == ".npy" and result.with_labels:
        raise UsageError("an .npy file holds one array, so --with-labels needs .csv or .parquet")
    if result.output == "attention" and (result.format == ".npy" or result.with_labels):
        raise UsageError("--output attention is a table of edges, so it needs .csv or .parquet, and no --with-labels")
    if result.top_k or result.pairs:
        if result.top_k and result.pairs:
            raise UsageError("--top-k and --pairs exclude each other; choose one")
        if result.format == ".npy" or result.with_labels or result.output != "classes":
            raise UsageError(
                "--top-k and --pairs write a table of pairs: .csv or .parquet, with no --output or --with-labels"
            )
    if result.threshold and result.output not in ("classes", "probabilities"):
        raise UsageError(f"--threshold chooses classes, and would change nothing in --output {result.output}")
    if result.parts and (result.format != ".parquet" or result.pairs):
        raise UsageError("--parts needs an --out that ends in .parquet, and no --pairs")
    if result.csv_text == "spreadsheet" and not result.format.startswith(".csv"):
        raise UsageError("--csv-text spreadsheet is for a .csv or .csv.gz file")
    return PredictConfig(result, data, options_from(LaunchOptions, arguments))
