"""The `dgcn plan` command. It never imports torch, unless a graph's own file needs it."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence

from dgcn._util.arguments import options_from
from dgcn._util.stdout import say
from dgcn.cost import Survey, Workload, survey_graph, survey_sizes
from dgcn.cost.random_graph import USUAL_SKEW
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.launch import fail_early
from dgcn.layout import GridShape
from dgcn.partition import ensure_store
from dgcn.partition.request import GraphRequest
from dgcn.plan.advice import advise
from dgcn.plan.flags import make_parser, sizes_from
from dgcn.plan.output import as_json, as_text


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        if arguments.grid and arguments.ranks:
            raise UsageError("--grid and --ranks exclude each other; choose one")
        memory = math.inf if arguments.memory is None else GraphRequest(memory=arguments.memory).memory_bytes
        survey = _survey(arguments)
        advice = advise(survey, arguments.grid or [], arguments.ranks or [], memory)
    except DgcnError as error:
        return fail_early(str(error))
    say((as_json if arguments.json else as_text)(survey, advice, memory))
    return 0


def _survey(arguments: argparse.Namespace) -> Survey:
    workload = options_from(Workload, arguments)
    if (sizes := sizes_from(arguments)) is not None:
        return survey_sizes(sizes, workload, USUAL_SKEW if arguments.skew is None else arguments.skew)
    largest = max(
        arguments.grid or map(GridShape.near_square, arguments.ranks or []), key=lambda s: s.size, default=None
    )
    request = GraphRequest(arguments.graph, arguments.root, order=arguments.order)
    store = ensure_store(request, grid=largest, show_progress=sys.stderr.isatty())
    if store.facts.task == "unlabelled":
        raise DataError(f"{store.path} has no labels, so there is no training to plan; store it with --labels")
    return survey_graph(store, workload, sample_entries=arguments.sample)


if __name__ == "__main__":
    sys.exit(main())
