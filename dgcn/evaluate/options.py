"""The flags of `dgcn evaluate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dgcn._util.arguments import options_from
from dgcn._util.flags import Flag, command_parser, declared, flag
from dgcn.launch import LaunchOptions, Parser
from dgcn.partition.request import GraphRequest
from dgcn.trained.options import THRESHOLD, InferenceOptions

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class ScoreOptions(InferenceOptions):
    test_only: bool = flag(False, "score only those unseen vertices that are in the test set", group="scores")
    threshold: str | None = flag(None, "of two classes, the positive one from this probability (validation)", THRESHOLD)
    json: bool = flag(False, "print one JSON object, and nothing else")


@dataclass(frozen=True)
class EvaluateConfig:
    scores: ScoreOptions
    data: GraphRequest
    launch: LaunchOptions
    module: nn.Module | None = None
    """In place of `scores.model`."""


def parse_config(argv: Sequence[str]) -> EvaluateConfig:
    about = "Score a run on the labelled vertices that it has not seen, in its own graph or that of --graph or --edges."
    parser = command_parser(Parser, "evaluate", "--run RUN [options]", about, all_flags())
    return make_config(vars(parser.parse_args(argv)))


def all_flags() -> dict[str, Flag]:
    return declared(ScoreOptions, LaunchOptions, GraphRequest)


def make_config(arguments: Mapping[str, Any]) -> EvaluateConfig:
    data = options_from(GraphRequest, arguments)
    if data.names_graph:
        data.check()
    return EvaluateConfig(options_from(ScoreOptions, arguments), data, options_from(LaunchOptions, arguments))
