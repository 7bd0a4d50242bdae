"""The command line of `dgcn plan`."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace

from dgcn._util.arguments import at_least, planned_grid, planned_ranks
from dgcn.config.model import add_model_arguments
from dgcn.config.run import add_exchange_arguments
from dgcn.cost.workload import USUAL_SKEW, Sizes
from dgcn.errors import UsageError
from dgcn.launch import Parser
from dgcn.partition.request import ORDERS, GraphRequest

# Every graph is taken as undirected, which is how it is usually trained.
PUBLISHED = {
    "Reddit": Sizes(232_965, 114_615_892, 602, 41, 0.659, 0.102),
    "ogbn-arxiv": Sizes(169_343, 2_315_598, 128, 40, 0.537, 0.176),
    "ogbn-products": Sizes(2_449_029, 123_718_280, 100, 47, 0.080, 0.016),
    "ogbn-papers100M": Sizes(111_059_956, 2 * 1_615_685_872, 128, 172, 0.0109, 0.0011),
}

_SIZE_FLAGS = {
    "vertices": "vertices",
    "edges": "entries",
    "features": "features",
    "classes": "classes",
    "train_share": "train_share",
    "val_share": "validation_share",
    "symmetric": "symmetric",
    "weighted": "weighted",
}
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dgcn plan",
        usage="%(prog)s (--graph NAME|PATH | --like NAME | --vertices N --edges N --features N --classes N) [options]",
        description="Predict the memory, traffic and work of training a model on a graph, without training it.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("a graph that you have").add_argument
    add("--graph", metavar="NAME|PATH", help="a store, or anything else that dgcn train's --graph takes")
    add("--root", default=GraphRequest.root, metavar="DIR", help="named datasets lie in DIR/NAME/raw (%(default)s)")
    add("--order", choices=ORDERS, help="of the vertices, unless the graph is a store (balanced)")
    add("--sample", type=_count, default=4_000_000, metavar="N", help="count up to N edges, and sample beyond (4M)")

    add = parser.add_argument_group("or its sizes", "A number N may be written 2500000, 2.5M or 2.5e6.").add_argument
    add("--like", type=_published, metavar="NAME", help=f"start from the sizes of {', '.join(PUBLISHED)}")
    add("--vertices", type=_count, metavar="N")
    add("--edges", type=_count, metavar="N", help="an undirected edge counts twice")
    add("--features", type=_count, metavar="N", help="per vertex")
    add("--classes", type=_count, metavar="N", help="or targets")
    add("--train-share", type=at_least(0.0), metavar="P", help="of the vertices (1)")
    add("--val-share", type=at_least(0.0), metavar="P", help="of the vertices (0)")
    add("--directed", action="store_false", dest="symmetric", default=None, help="edges have a direction")
    add("--weighted", action="store_true", default=None, help="edges have weights")
    add("--skew", type=at_least(0.0, below=4), metavar="S", help=f"standard deviation of log(degree) ({USUAL_SKEW})")

    add = parser.add_argument_group("the job").add_argument
    add("--ranks", type=_ranks, nargs="+", metavar="N", help="the best grid for each; for one count, every grid")
    add("--grid", type=planned_grid, nargs="+", metavar="RxC", help="just these grids")
    add("--memory", metavar="SIZE", help="of one rank, such as 64G; alone, it finds how many ranks you need")
    add_exchange_arguments(add)
    add("--eval-every", type=at_least(0), default=1, metavar="N", help="0 saves the memory of evaluation (1)")
    add("--json", action="store_true", help="print the figures as JSON")
    add_model_arguments(parser)
    return parser


def sizes_from(arguments: argparse.Namespace) -> Sizes | None:
    """None if the graph itself is given."""
    given = {field: value for flag, field in _SIZE_FLAGS.items() if (value := getattr(arguments, flag)) is not None}
    if arguments.graph is not None:
        if given or arguments.like or arguments.skew is not None:
            raise UsageError("--graph has its own sizes; give either a graph, or sizes and --like")
        return None
    if arguments.order is not None:
        raise UsageError("--order needs --graph: bare sizes say nothing about an order")
    if arguments.like:
        sizes = replace(arguments.like, **given)
    elif missing := [f"--{flag}" for flag in list(_SIZE_FLAGS)[:4] if getattr(arguments, flag) is None]:
        raise UsageError(f"give --graph, or --like, or all four sizes; missing are {', '.join(missing)}")
    else:
        sizes = Sizes(**given)
    if not sizes.train_share:
        raise UsageError("--train-share must be above 0")
    if sizes.vertices >= 2**31:
        raise UsageError(f"a graph has at most {2**31 - 1:,} vertices, not {sizes.vertices:,}")
    if sizes.entries > sizes.vertices * (sizes.vertices - 1):
        raise UsageError(f"{sizes.vertices:,} vertices cannot have {sizes.entries:,} edges")
    return sizes


def _count(text: str) -> int:
    multiplier = _MULTIPLIERS.get(text[-1:].lower())
    try:
        value = float(text[:-1]) * multiplier if multiplier else float(text)
    except ValueError:
        value = math.nan
    if not 1 <= value < 1e18 or not math.isclose(value, round(value)):
        raise argparse.ArgumentTypeError(f"takes a positive whole number, such as 2500000 or 2.5M, not {text!r}")
    return round(value)


def _ranks(text: str) -> int:
    return planned_ranks(_count(text))


def _published(text: str) -> Sizes:
    for name, sizes in PUBLISHED.items():
        if text.lower() in (name.lower(), name.lower().removeprefix("ogbn-")):
            return sizes
    raise argparse.ArgumentTypeError(f"takes one of {', '.join(PUBLISHED)}, not {text!r}")
