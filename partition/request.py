"""Which graph to use and how to read it: the flags that every command shares. Quick to import."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgcn._util.arguments import at_least, options_from
from dgcn.errors import UsageError
from dgcn.partition.catalogue import DATASETS, find_dataset

ORDERS = ("balanced", "natural", "random", "metis", "community")
TABLES = ("edges", "features", "labels", "splits")
USUAL_FRACTIONS = "0.6,0.2,0.2"
SAME_GRAPH = frozenset({"root", "order", "memory"})
"""Flags that find or store a graph without changing it."""
RIVALS = (
    ("graph", "edges"),
    ("features", "random_features"),
    ("labels", "random_labels"),
    ("splits", "split_fractions"),
    ("split_column", "split_fractions"),
    ("weight_column", "ignore_weights"),
    ("normalize_features", "divide_features"),
)
"""Pairs of flags that exclude each other."""
_LEAST_MEMORY = 64 << 10


@dataclass(frozen=True)
class GraphRequest:
    """Each field is the flag of the same name. None leaves the choice to the data."""

    graph: str | None = None
    root: str = "data"
    edges: str | Sequence[str] | None = None
    features: str | None = None
    labels: str | None = None
    splits: str | None = None
    order: str | None = None
    memory: str = "2G"

    directed: bool | None = None
    reverse: bool = False
    duplicates: str | None = None
    ignore_weights: bool = False
    num_vertices: int | None = None
    id_base: int | None = None
    text_ids: bool = False
    unknown_vertices: str = "error"

    source_column: str | None = None
    target_column: str | None = None
    weight_column: str | None = None
    id_column: str | None = None
    label_column: str | None = None
    feature_columns: str | None = None
    split_column: str | None = None
    header: str | None = None
    no_header: str | None = None
    delimiter: str | None = None
    decimal: str | None = None

    normalize_features: bool | None = None
    standardize: bool = False
    impute: str | None = None
    categorical: str | None = None
    feature_lists: str | None = None
    task: str | None = None
    random_features: int | None = None
    random_labels: int | None = None
    split_fractions: str | None = None
    data_seed: int = 0
    divide_features: bool = False
    legacy: bool = False
    """For a stored run of format 1: draw by row, as it did, and let pass the flags that it ignored."""

    def __post_init__(self) -> None:
        """One list is kept as text and several as a list, so that equal requests are equal in JSON too."""
        lists = self.edge_lists
        object.__setattr__(self, "edges", lists[0] if len(lists) == 1 else lists or None)

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace | Mapping[str, Any]) -> GraphRequest:
        request = options_from(cls, arguments)
        request.check()
        return request

    @staticmethod
    def is_path(text: str) -> bool:
        """False for the name of a dataset; write ./Cora for a folder of that name."""
        return find_dataset(text) is None

    @property
    def edge_lists(self) -> list[str]:
        return [self.edges] if isinstance(self.edges, str) else list(self.edges or ())

    @property
    def name(self) -> str:
        """The graph, as a message calls it."""
        return self.graph or " and ".join(self.edge_lists)

    @property
    def paths(self) -> list[str]:
        """Every file, folder and glob that the flags name."""
        graph = self.graph if self.graph and self.is_path(self.graph) else None
        return [text for text in (graph, *self.edge_lists, self.features, self.labels, self.splits) if text]

    def absolute(self) -> GraphRequest:
        """The same request, for use from any folder."""
        paths = {text: os.path.abspath(os.path.expanduser(text)) for text in (self.root, *self.paths)}
        moved: dict[str, Any] = {
            name: paths[text] for name in ("root", "features", "labels", "splits") if (text := getattr(self, name))
        }
        if self.graph and self.is_path(self.graph):
            moved["graph"] = paths[self.graph]
        return replace(self, **moved, edges=[paths[text] for text in self.edge_lists])

    @property
    def memory_bytes(self) -> int:
        return _parse_memory(self.memory)

    @property
    def fractions(self) -> tuple[float, float, float]:
        return _parse_fractions(self.split_fractions or USUAL_FRACTIONS)

    def has_header(self, table: str) -> bool | None:
        """What the user said about one of `TABLES`. Naming a table outranks saying all."""
        for word in (table, "all"):
            for listed, answer in ((self.header, True), (self.no_header, False)):
                if word in (listed or "").split(","):
                    return answer
        return None

    def check(self) -> None:
        if not self.graph and not self.edges:
            raise UsageError("name a graph with --graph NAME|PATH (try --graph synthetic) or --edges FILE")
        for first, second in RIVALS:
            if getattr(self, first) and getattr(self, second) and not (self.legacy and first == "split_column"):
                raise UsageError(f"--{first} and --{second} exclude each other; choose one".replace("_", "-"))
        for flag, listed in (("--header", self.header), ("--no-header", self.no_header)):
            if listed is not None and not set(listed.split(",")) <= {*TABLES, "all"}:
                raise UsageError(f"{flag} takes some of {', '.join(TABLES)} and all, not {listed!r}")
        if both := {*(self.header or "").split(",")} & {*(self.no_header or "").split(",")} - {""}:
            raise UsageError(f"--header and --no-header both name {min(both)}; choose one")
        if self.order not in (None, *ORDERS):
            raise UsageError(f"--order takes one of {', '.join(ORDERS)}, not {self.order!r}")
        _ = self.memory_bytes, self.fractions


class _Once(argparse.Action):
    """argparse would keep the last file and drop the others."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{flag} takes one file; for several parts, name their folder or a quoted glob")
        setattr(namespace, self.dest, value)


def add_graph_arguments(parser: argparse.ArgumentParser) -> None:
    switch, default = argparse.BooleanOptionalAction, GraphRequest()

    add = parser.add_argument_group("graph").add_argument
    names = ", ".join(dataset.name for dataset in DATASETS)
    add("--graph", metavar="NAME|PATH", help=f"a store, a graph file, a dataset folder, or one of {names}")
    add("--root", default=default.root, metavar="DIR", help="named datasets lie in DIR/NAME/raw (%(default)s)")
    add("--edges", nargs="+", action="extend", metavar="F", help="edge lists: files, or folders or globs of parts")
    once: dict[str, Any] = {"action": _Once, "metavar": "F"}
    add("--features", **once, help="an array, or a table keyed by vertex id (128 random ones)")
    add("--labels", **once, help="an array, or a table keyed by vertex id")
    add("--splits", **once, help="an array, a table, or a folder of train, valid and test id lists (drawn)")
    add("--order", choices=ORDERS, help="of the vertices; metis and community trade balance for traffic (balanced)")
    add("--memory", default=default.memory, metavar="SIZE", help="for edges and features while storing (%(default)s)")

    add = parser.add_argument_group("reading edges").add_argument
    add("--directed", action=switch, help="keep the edges' direction (only for a PyG Data)")
    add("--reverse", action="store_true", help="send messages from target to source")
    add("--duplicates", choices=["merge", "sum", "mean", "min", "max"], help="what a repeated edge weighs (merge)")
    add("--ignore-weights", action="store_true", help="treat every edge as weight 1")
    add("--num-vertices", type=at_least(1), metavar="N", help="ids are row numbers, and there are this many")
    add("--id-base", type=int, choices=[0, 1], help="the id of an array's first row (inferred)")
    add("--text-ids", action="store_true", help="accept ids that look like mistakes, such as a word among numbers")
    add(
        "--unknown-vertices",
        choices=["error", "drop", "keep"],
        default=default.unknown_vertices,
        help="for ids without features: drop their edges and labels, or keep them and --impute (%(default)s)",
    )

    add = parser.add_argument_group("reading tables", "A column C is a name, or a position from 0.").add_argument
    add("--source-column", metavar="C", help="in the edges (inferred)")
    add("--target-column", metavar="C", help="in the edges (inferred)")
    add("--weight-column", metavar="C", help="in the edges (none)")
    add("--id-column", metavar="C", help="in features, labels and splits; none if rows are in id order (inferred)")
    add("--label-column", metavar="C,...", help="in the labels, or else the features (inferred)")
    add("--feature-columns", metavar="C,...", help="also ranges, such as 2-9 (all the others)")
    add("--split-column", metavar="C,...", help="in the splits, or else the labels or features (inferred)")
    for flag, verb in (("--header", "start with"), ("--no-header", "have no")):
        add(flag, nargs="?", const="all", metavar="edges,...", help=f"these tables {verb} column names (inferred)")
    add("--delimiter", metavar="CHAR", help="a character, tab or space (inferred)")
    add("--decimal", choices=["point", "comma"], help="the decimal mark (inferred)")

    add = parser.add_argument_group("features, labels and splits").add_argument
    add("--normalize-features", action=switch, help="scale each row to sum to 1 (for Cora, CiteSeer and PubMed)")
    add("--divide-features", action="store_true", help="the same without subtracting the least value, as in CAGNET")
    add("--standardize", action="store_true", help="to mean 0 and variance 1 over the training vertices")
    add("--impute", choices=["mean", "zero"], help="fill missing features; the mean is the training vertices'")
    add("--categorical", metavar="C,...", help="encode these columns one-hot; auto takes every column of text")
    add("--feature-lists", choices=["values", "indices"], help="what a list in one cell holds (inferred)")
    add("--task", choices=["multiclass", "multilabel", "regression"], help="what the labels are (inferred)")
    add("--random-features", type=at_least(1, below=65537), metavar="N", help="use N random features")
    add("--random-labels", type=at_least(2, below=65537), metavar="N", help="use N random classes; all vertices train")
    add("--split-fractions", metavar="T,V,E", help=f"draw train, validation and test sets by id ({USUAL_FRACTIONS})")
    add("--data-seed", type=at_least(0), default=0, metavar="N", help="for orders, drawn splits and random data (0)")
    add("--legacy", action="store_true", help=argparse.SUPPRESS)


def _parse_memory(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", str(text).strip(), re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if size < _LEAST_MEMORY:
        raise UsageError(f"--memory takes a size of at least 64K, such as 512M or 4G, not {text!r}")
    return size


def _parse_fractions(text: str) -> tuple[float, float, float]:
    try:
        train, validation, test = map(float, text.split(","))
        if train > 0 and validation >= 0 and test >= 0 and train + validation + test <= 1 + 1e-9:
            return train, validation, test
    except ValueError:
        pass
    raise UsageError(f"--split-fractions takes three shares that sum to at most 1, such as 0.8,0.1,0.1, not {text!r}")
