"""Which graph to use and how to read it: the flags that every command shares. Quick to import."""

from __future__ import annotations

import argparse
import codecs
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgcn._util.arguments import COUNT, ON_OFF, POSITIVE, Value, at_least, one_of
from dgcn._util.flags import Settings, Tag, declared, flag, rival_pairs, spelled
from dgcn._util.units import parse_size
from dgcn.errors import UsageError
from dgcn.partition.catalogue import DATASETS, find_dataset

TABLES = ("edges", "features", "labels", "splits")
USUAL_FRACTIONS, USUAL_LINK_FRACTIONS = "0.6,0.2,0.2", "0.85,0.05,0.1"


class _Once(argparse.Action):
    """argparse would keep the last file and drop the others."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{flag} takes one file; for several parts, name their folder or a quoted glob")
        setattr(namespace, self.dest, value)


def _shares(text: str | None) -> tuple[float, float, float]:
    train, validation, test = map(float, (text or USUAL_FRACTIONS).split(","))
    return train, validation, test


def _are_shares(text: str) -> bool:
    train, validation, test = _shares(text)
    return train > 0 and validation >= 0 and test >= 0 and train + validation + test <= 1 + 1e-9


def split_scope(item: str) -> tuple[str, str]:
    """features=tab is a value for one file."""
    match = re.fullmatch(r"(.+)=(.+)", item, re.DOTALL)
    return (match[1], match[2]) if match else ("", item)


def parse_delimiter(text: str) -> str | None:
    names = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";"}
    delimiter = names.get(text, text)
    return delimiter if len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n' else None


def _is_encoding(name: str) -> bool:
    try:
        return codecs.lookup(name) is not None and isinstance("a".encode(name), bytes)
    except LookupError:
        return False


def _per_file(metavar: str, wanted: str = "", accepts: Callable[[str], object] = lambda text: True) -> Value:
    return Value(metavar, wanted, accepts=lambda item: bool(accepts(split_scope(item)[1])), syntax=_REPEATED)


def _word_per_file(*choices: str) -> Value:
    return _per_file("|".join(choices), f"one of {', '.join(choices)}", choices.__contains__)


_REPEATED = {"action": "append"}
SIZE = Value(
    "SIZE", "a size of at least 64K, such as 512M or 4G", accepts=lambda text: (parse_size(text) or 0) >= 64 << 10
)
_SHARES = Value("T,V,E", "three shares that sum to at most 1, such as 0.8,0.1,0.1", accepts=_are_shares)
_FILE, _FILES = Value("F", syntax={"action": _Once}), Value("F").many(action="extend")
_COLUMN, _COLUMNS = _per_file("C"), Value("C,...")
_SOME_TABLES = Value("FILE,...", "some files or roles", accepts=bool, syntax={"nargs": "?", "const": "all"})
_ORDER = one_of("balanced", "natural", "random", "metis", "community")
_MERGE, _UNKNOWN = one_of("merge", "sum", "mean", "min", "max"), one_of("error", "drop", "keep")
_EDGE_TABLE, _TEXT_TABLE = "a table of edges", "a table in a text file"


@dataclass(frozen=True)
class GraphRequest(Settings):
    """Each field is the flag of the same name. None leaves the choice to the data."""

    graph: str | None = flag(
        None,
        f"a store, a graph file, a dataset folder, or one of {', '.join(dataset.name for dataset in DATASETS)}",
        Value("NAME|PATH"),
        Tag.PATH,
        excludes="edges",
        group="graph",
    )
    root: str = flag("data", "named datasets lie in DIR/NAME/raw", Value("DIR"), Tag.PATH | Tag.SAME_GRAPH)
    edges: str | Sequence[str] | None = flag(None, "edge lists: files, or folders or globs of parts", _FILES, Tag.PATH)
    features: str | None = flag(None, "an array, or a table keyed by vertex id (128 random ones)", _FILE, Tag.PATH)
    labels: str | None = flag(
        None, "an array, or a table keyed by vertex id", _FILE, Tag.PATH, excludes="random_labels"
    )
    splits: str | None = flag(
        None,
        "an array, a table, or a folder of train, valid and test id lists; for links, lists of pairs (drawn)",
        _FILE,
        Tag.PATH,
        excludes="split_fractions",
    )
    order: str | None = flag(
        None, "of the vertices; metis and community trade balance for traffic (balanced)", _ORDER, Tag.SAME_GRAPH
    )
    memory: str = flag("2G", "for edges and features while storing", SIZE, Tag.SAME_GRAPH)

    directed: bool | None = flag(
        None, "keep the edges' direction (only for a PyG Data, or if the file says so)", ON_OFF, group="reading edges"
    )
    bipartite: bool | None = flag(
        None, "sources and targets are two kinds of vertices, each with its own ids (asked, if they seem so)", ON_OFF
    )
    reverse: bool = flag(False, "send messages from target to source")
    duplicates: str | None = flag(None, "what a repeated edge weighs (merge)", _MERGE)
    ignore_weights: bool = flag(False, "treat every edge as weight 1")
    num_vertices: int | None = flag(None, "ids are row numbers, and there are this many", POSITIVE)
    id_base: int | None = flag(
        None,
        "the id of an array's first row (inferred)",
        one_of(0, 1),
        needs="an array, or a table without ids, whose rows are the vertices",
    )
    text_ids: bool = flag(False, "accept ids that look like mistakes, such as a word among numbers")
    unknown_vertices: str = flag(
        "error", "for ids without features: drop their edges and labels, or keep them and --impute", _UNKNOWN
    )

    source_column: str | Sequence[str] | None = flag(
        None,
        "in the edges (inferred)",
        _COLUMN,
        needs=_EDGE_TABLE,
        group="reading tables\nA column C is a name, or a position from 0. For one file, repeat a flag with FILE=VALUE;"
        " FILE is its name, or edges, features, labels or splits.",
    )
    target_column: str | Sequence[str] | None = flag(None, "in the edges (inferred)", _COLUMN, needs=_EDGE_TABLE)
    weight_column: str | Sequence[str] | None = flag(
        None, "in the edges (none)", _COLUMN, needs=_EDGE_TABLE, excludes="ignore_weights"
    )
    time_column: str | Sequence[str] | None = flag(
        None, "in the edges: for --task link, hold out the latest (none)", _COLUMN, needs=_EDGE_TABLE, excludes="splits"
    )
    id_side: str | Sequence[str] | None = flag(
        None,
        "with --bipartite, the side that the ids in features, labels and splits are of",
        _word_per_file("source", "target"),
        needs="--bipartite, and a table of features, labels or splits",
    )
    id_column: str | Sequence[str] | None = flag(
        None,
        "in features, labels and splits; none if rows are in id order (inferred)",
        _COLUMN,
        needs="a table of features, labels or splits that has this column",
    )
    label_column: str | None = flag(None, "in the labels, or else the features; or none (inferred)", _COLUMNS)
    feature_columns: str | None = flag(None, "also ranges, such as 2-9 (all the others)", _COLUMNS)
    split_column: str | None = flag(
        None, "in the splits, or else the labels or features (inferred)", _COLUMNS, excludes="split_fractions"
    )
    header: str | None = flag(None, "these tables start with column names (inferred)", _SOME_TABLES)
    no_header: str | None = flag(None, "these tables have no column names (inferred)", _SOME_TABLES)
    delimiter: str | Sequence[str] | None = flag(
        None,
        "a character, tab or space (inferred)",
        _per_file("CHAR", "one character, tab or space", parse_delimiter),
        needs=_TEXT_TABLE,
    )
    decimal: str | Sequence[str] | None = flag(
        None, "the decimal mark (inferred)", _word_per_file("point", "comma"), needs=_TEXT_TABLE
    )
    comment: str | Sequence[str] | None = flag(
        None,
        "lines that start so are no rows; or none (#, %% and //, unless the line may be a row)",
        _per_file("MARK,...", "marks such as # or none", lambda marks: marks.strip(", ")),
        needs=_TEXT_TABLE,
    )
    skip_lines: str | Sequence[str] | None = flag(
        None,
        "the lines above the header or first row (a title, inferred)",
        _per_file("N", "a whole number below 100,000", lambda text: re.fullmatch("[0-9]{1,5}", text)),
        needs=_TEXT_TABLE,
    )
    encoding: str | Sequence[str] | None = flag(
        None,
        "such as gbk or shift_jis (UTF-8, UTF-16, UTF-32 or cp1252, inferred)",
        _per_file("NAME", "the name of an encoding, such as utf-8, cp1252 or gbk", _is_encoding),
        needs="a table in a text or JSON file",
    )
    edge_layout: str | Sequence[str] | None = flag(
        None,
        "a row for each edge, two rows of ends, an adjacency matrix, adjacency lists, NetworkX's edge list with dicts,"
        " node-link JSON or GraphML (list, unless it is or may be another)",
        _word_per_file("list", "rows", "matrix", "adjlist", "networkx", "node-link", "graphml"),
        needs="a table or an array of edges",
    )

    normalize_features: bool | None = flag(
        None,
        "scale each row to sum to 1 (for Cora, CiteSeer and PubMed)",
        ON_OFF,
        excludes="divide_features",
        group="features, labels and splits",
    )
    standardize: bool = flag(False, "to mean 0 and variance 1 over the training vertices")
    impute: str | None = flag(None, "fill missing features; the mean is the training vertices'", one_of("mean", "zero"))
    categorical: str | None = flag(None, "encode these columns one-hot; auto takes every column of text", _COLUMNS)
    feature_lists: str | None = flag(
        None,
        "what a list in one cell holds (inferred)",
        one_of("values", "indices"),
        needs="a column of lists among the features",
    )
    task: str | None = flag(
        None,
        "what the labels are; or link, to predict edges (inferred)",
        one_of("multiclass", "multilabel", "regression", "link"),
    )
    random_features: int | None = flag(None, "use N random features", at_least(1, below=65537), excludes="features")
    random_labels: int | None = flag(None, "use N random classes; all vertices train", at_least(2, below=65537))
    split_fractions: str | None = flag(
        None,
        f"draw train, validation and test sets by id ({USUAL_FRACTIONS}; for links, {USUAL_LINK_FRACTIONS})",
        _SHARES,
        needs="labels or --task link",
    )
    data_seed: int = flag(0, "for orders, drawn splits and random data", COUNT)
    divide_features: bool = flag(False, "--normalize-features without subtracting the least value, as in CAGNET")
    missing_label: Sequence[str] | None = flag(
        None,
        "besides empty cells, only these labels are missing (-1, -100, NA and the like)",
        Value("MARK").many(action="extend"),
        needs="labels that are read from files",
    )
    array: Sequence[str] | None = flag(
        None,
        "which array of an .npz, .pt or .mat file holds the edges, features, labels or splits (by its name)",
        Value(
            "ROLE=NAME",
            f"ROLE=NAME, where ROLE is one of {', '.join(TABLES)}",
            accepts=lambda text: re.fullmatch(f"({'|'.join(TABLES)})=.+", text) is not None,
        ).many(action="extend"),
        group="reading other layouts",
    )
    feature_layout: str | Sequence[str] | None = flag(
        None,
        "a row for each vertex, a row for each vertex and feature, or word2vec's text (table, unless it is another)",
        _word_per_file("table", "long", "word2vec"),
        needs="features in a table or a text file",
    )
    label_layout: str | Sequence[str] | None = flag(
        None,
        "lists has a vertex and any number of labels on each line (table)",
        _word_per_file("table", "lists"),
        needs="--labels in a table or a text file",
    )
    features_from_edges: bool = flag(False, "give each vertex the mean of its edges' features", excludes="features")
    legacy: bool = flag(False, argparse.SUPPRESS)
    """For a stored run of format 1: draw by row, as it did, and let pass the flags that it ignored."""

    def __post_init__(self) -> None:
        """One value is kept as text and several as a list, so that equal requests are equal in JSON too."""
        super().__post_init__()
        for name in ("edges", *per_file_flags()):
            items = self.items(name)
            object.__setattr__(self, name, items[0] if len(items) == 1 else items or None)

    def items(self, name: str) -> list[str]:
        value = getattr(self, name)
        return [value] if isinstance(value, str) else list(value or ())

    @staticmethod
    def is_path(text: str) -> bool:
        """False for the name of a dataset; write ./Cora for a folder of that name."""
        return find_dataset(text) is None

    @property
    def edge_lists(self) -> list[str]:
        return self.items("edges")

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

    def array_for(self, role: str) -> str | None:
        """What `--array` says about one of `TABLES`."""
        return dict(item.split("=", 1) for item in self.array or ()).get(role)

    @property
    def names_graph(self) -> bool:
        return self.graph is not None or self.edges is not None

    @property
    def memory_bytes(self) -> int:
        return parse_size(self.memory) or 0

    @property
    def fractions(self) -> tuple[float, float, float]:
        return _shares(self.split_fractions or (USUAL_LINK_FRACTIONS if self.task == "link" else None))

    def check(self) -> None:
        if not self.graph and not self.edges:
            raise UsageError("name a graph with --graph NAME|PATH (try --graph synthetic) or --edges FILE")
        for first, second in rival_pairs(type(self)):
            if getattr(self, first) and getattr(self, second) and not (self.legacy and first == "split_column"):
                raise UsageError(f"{spelled(first)} and {spelled(second)} exclude each other; choose one")
        if both := {*(self.header or "").split(",")} & {*(self.no_header or "").split(",")} - {""}:
            raise UsageError(f"--header and --no-header both name {min(both)}; choose one")


def per_file_flags() -> list[str]:
    return [name for name, each in declared(GraphRequest).items() if each.takes.syntax is _REPEATED]
