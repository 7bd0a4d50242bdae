"""The command line of `dgcn plan`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dgcn._util.arguments import MOST_PLANNED_RANKS, PLANNED_GRID, PLANNED_RANKS, Value, at_least, one_of
from dgcn._util.flags import Settings, Tag, command_parser, declared, flag
from dgcn.config.model import ModelOptions
from dgcn.config.settings import training_flags
from dgcn.cost.workload import USUAL_SKEW, Sizes
from dgcn.errors import UsageError
from dgcn.launch import Parser
from dgcn.layout import GridShape
from dgcn.partition.request import SIZE, GraphRequest

# Every graph is taken as undirected, which is how it is usually trained.
PUBLISHED = {
    "Reddit": Sizes(232_965, 114_615_892, 602, 41, 0.659, 0.102),
    "ogbn-arxiv": Sizes(169_343, 2_315_598, 128, 40, 0.537, 0.176),
    "ogbn-products": Sizes(2_449_029, 123_718_280, 100, 47, 0.080, 0.016),
    "ogbn-papers100M": Sizes(111_059_956, 2 * 1_615_685_872, 128, 172, 0.0109, 0.0011),
}

_MULTIPLIERS = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}


def _count(text: str) -> int:
    multiplier = _MULTIPLIERS.get(text[-1:].lower())
    value = float(text[:-1]) * multiplier if multiplier else float(text)
    if not 1 <= value < 1e18 or not math.isclose(value, round(value)):
        raise ValueError(text)
    return round(value)


def _published(text: str) -> str | None:
    return next((name for name in PUBLISHED if name.lower() in (text.lower(), f"ogbn-{text.lower()}")), None)


_COUNT = Value("N", "a positive whole number, such as 2500000 or 2.5M", _count)
_RANKS = Value("N", PLANNED_RANKS, _count, lambda count: count <= MOST_PLANNED_RANKS).many()
_NAME = Value("NAME", f"one of {', '.join(PUBLISHED)}", _published, bool)


@dataclass(frozen=True)
class _PlanOptions(Settings):
    sample: int = flag(4_000_000, "count up to N edges, and sample beyond (4M)", _COUNT, group="graph")

    like: str | None = flag(
        None,
        f"start from the sizes of {', '.join(PUBLISHED)}",
        _NAME,
        group="or its sizes\nA number N may be written 2500000, 2.5M or 2.5e6.",
    )
    vertices: int | None = flag(None, "in all", _COUNT)
    edges: int | None = flag(None, "an undirected edge counts twice", _COUNT)
    features: int | None = flag(None, "per vertex", _COUNT)
    classes: int | None = flag(None, "or targets", _COUNT)
    train_share: float | None = flag(None, "of the vertices (1)", at_least(0.0, "P"))
    val_share: float | None = flag(None, "of the vertices (0)", at_least(0.0, "P"))
    directed: bool | None = flag(None, "edges have a direction")
    weighted: bool | None = flag(None, "edges have weights")
    skew: float | None = flag(None, f"standard deviation of log(degree) ({USUAL_SKEW})", at_least(0.0, "S", below=4))

    ranks: Sequence[int] | None = flag(
        None, "the best grid for each; for one count, every grid", _RANKS, group="the job"
    )
    grid: Sequence[GridShape] | None = flag(None, "just these grids", PLANNED_GRID.many())
    memory: str | None = flag(
        None, "of one rank or its GPU, such as 64G; alone, it finds how many ranks you need", SIZE
    )
    device: str = flag("cpu", "cuda gives each rank a GPU, by default like this host's", one_of("cpu", "cuda"))
    kernel: str = flag("auto", "on a GPU", one_of("auto", "torch", "triton"))
    json: bool = flag(False, "print the figures as JSON")


def make_parser() -> argparse.ArgumentParser:
    usage = "(--graph NAME|PATH | --like NAME | --vertices N --edges N --features N --classes N) [options]"
    about = "Predict the memory, traffic and work of training a model on a graph, without training it."
    graph = {name: declared(GraphRequest)[name] for name in ("graph", "root", "order", "task")}
    flags = graph | declared(_PlanOptions, ModelOptions) | training_flags(Tag.COST)
    return command_parser(Parser, "plan", usage, about, flags)


def sizes_from(arguments: argparse.Namespace) -> Sizes | None:
    """None if the graph itself is given."""
    needed = ("vertices", "edges", "features", "classes")
    typed = {name: getattr(arguments, name) for name in (*needed, "train_share", "val_share", "weighted")}
    fields = {"edges": "entries", "val_share": "validation_share"}
    given = {fields.get(name, name): value for name, value in typed.items() if value is not None}
    given |= {"symmetric": False} if arguments.directed else {}
    if arguments.graph is not None:
        if given or arguments.like or arguments.skew is not None:
            raise UsageError("--graph has its own sizes; give either a graph, or sizes and --like")
        return None
    if arguments.order is not None:
        raise UsageError("--order needs --graph: bare sizes say nothing about an order")
    if arguments.task == "link":
        if given.keys() & {"classes", "train_share", "validation_share"}:
            raise UsageError("--task link has no classes, and no shares of the vertices; leave them out")
        given |= {"classes": 0, "train_share": 1.0, "validation_share": 0.0}
    if arguments.model == "lightgcn" or (arguments.embedding_dim and not arguments.like and "features" not in given):
        given["features"] = 0
    if arguments.like:
        sizes = replace(PUBLISHED[arguments.like], **given)
    elif missing := [f"--{name}" for name in needed if fields.get(name, name) not in given]:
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
