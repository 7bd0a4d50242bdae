"""The `dgcn plan` command."""

from __future__ import annotations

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
        memory = math.inf if arguments.memory is None else GraphRequest(memory=arguments.memory).memory_bytes
        model, statistics = options_from(ModelOptions, arguments), statistics_from(arguments, sizes_from(arguments))
        advice = advise(statistics, arguments.grid or [], arguments.ranks or [], memory)
    except DgcnError as error:
        return fail_early(str(error))
    say((as_json if arguments.json else as_text)(statistics, model, advice, memory))
    return 0


if __name__ == "__main__":
    sys.exit(main())
