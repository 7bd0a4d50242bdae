"""The `dgcn plan` command."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence

from dgcn._util.arguments import options_from
from dgcn._util.stdout import say
from dgcn.config.model import ModelOptions
from dgcn.errors import DgcnError, UsageError
from dgcn.launch import fail_early
from dgcn.partition.request import GraphRequest
from dgcn.plan.flags import make_parser, sizes_from


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    # Only now, so that --help loads neither torch nor NumPy.
    from dgcn.plan.advice import advise
    from dgcn.plan.graphs import statistics_from
    from dgcn.plan.output import as_json, as_text

    try:
        if arguments.grid and arguments.ranks:
            raise UsageError("--grid and --ranks exclude each other; choose one")
        if arguments.kernel != "auto" and arguments.device != "cuda":
            raise UsageError("--kernel needs --device cuda; a plan for CPUs is for the native kernel")
        memory = _memory_of_a_rank(arguments)
        model, statistics = options_from(ModelOptions, arguments), statistics_from(arguments, sizes_from(arguments))
        advice = advise(statistics, arguments.grid or [], arguments.ranks or [], memory)
    except DgcnError as error:
        return fail_early(str(error))
    say((as_json if arguments.json else as_text)(statistics, model, advice, memory))
    return 0


def _memory_of_a_rank(arguments: argparse.Namespace) -> float:
    """Where it computes. Unlimited unless a flag or a GPU says otherwise."""
    import torch

    if arguments.memory is not None:
        return GraphRequest(memory=arguments.memory).memory_bytes
    if arguments.device == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return math.inf


if __name__ == "__main__":
    sys.exit(main())
