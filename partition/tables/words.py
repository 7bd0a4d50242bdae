"""The words that people use for columns, roles and missing values."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dgcn.partition.source import TEST, TRAIN, VALIDATION


def _with_suffixes(words: str) -> frozenset[str]:
    return frozenset(word + suffix for word in words.split() for suffix in ("", "id", "node", "nodeid", "vertex"))


SOURCE = _with_suffixes("source src from start head sender citing follower u node1 nodea id1 vertex1")
TARGET = _with_suffixes("target tgt dst dest destination to end tail receiver cited followee v node2 nodeb id2 vertex2")
WEIGHT = frozenset({"weight", "weights", "edgeweight", "w"})
ID = frozenset({"id", "nodeid", "node", "vertexid", "vertex", "nid", "vid"})
WEAK_ID = frozenset({"name", "key", "index", "idx"})
"""An id only in the first column."""
ROW_NUMBER = frozenset({"", "unnamed0", "indexlevel0"})
"""What pandas calls its index."""
LABEL = frozenset({"label", "labels", "class", "classes", "classlabel", "nodelabel", "target"})
WEAK_LABEL = frozenset({"y", "category"})
"""A label only in a file of labels: among features, y may be a coordinate."""
SPLIT = frozenset({"split", "splits", "role", "set", "subset"})
HEADER = SOURCE | TARGET | WEIGHT | ID | WEAK_ID | LABEL | SPLIT | {"features", "feature", "embedding"}
EVERYDAY = WEAK_ID | LABEL | SPLIT | {"from", "to", "start", "end", "head", "tail", "sender", "receiver", "weight"}
"""These may as well be vertices of a graph of words."""
_NAMES_OF_IDS = SOURCE | TARGET | ID | set("name left right parent child word term neighbor neighbour".split())  # noqa: SIM905

NUMBER = (
    r"^[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$|^[-+]?[iI]nf(inity)?$"
    "|^[-+−]?\\d{1,3}([ '\xa0\u202f]\\d{3})+[.,]\\d+$"
)
"""With any decimal mark and grouping."""
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>", "?", "-", "\\n")
"""In lower case."""
ROLES = {
    **dict.fromkeys(("train", "training", "tr"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "va"), VALIDATION),
    **dict.fromkeys(("test", "testing", "te"), TEST),
}
_BESIDE_ROLES = {"mask", "masks", "idx", "index", "indices", "ids", "nodes", "is", "set"}


_BESIDE_LINK_ROLES = re.compile(r"(?<![a-z])(?:edges?|pairs|pos|positives?|(neg|negs|negatives?))(?![a-z])")

_CHOOSERS = (
    "user customer client buyer shopper visitor viewer listener reader reviewer member account profile uid",
    "session basket cart order invoice playlist",
    "author actor student person",
)
_KINDS = (
    *_CHOOSERS,
    "item product article asin sku movie film book isbn song track artist album game video business venue iid",
    "paper publication document doc course post tag group company recipe job",
    "drug compound",
    "disease",
    "gene protein",
)
"""Two columns that are named from different lines hold different kinds of things."""


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def is_column_name(cell: str) -> bool:
    return plain(cell) in HEADER or cell.lower().endswith("_id")


def may_name_ids(cell: str) -> bool:
    """Enough to doubt that a first row is data, but not to prove it a header."""
    return plain(cell) in _NAMES_OF_IDS or cell.lower().endswith("_id") or kind_named(cell) is not None


def name_both_ends(cells: Sequence[str]) -> bool:
    names = set(map(plain, cells))
    return bool(names & SOURCE and names & TARGET)


def kind_named(name: str) -> str | None:
    """What a column such as userId or movie_id holds, if its name tells."""
    suffix = "(id|idx|index|key|name|no|code)?s?"
    return next((kind for kind in _KINDS if re.fullmatch(f"({kind.replace(' ', '|')}){suffix}", plain(name))), None)


def are_two_kinds(first: str, second: str) -> bool:
    return len({kind_named(first), kind_named(second)} - {None}) == 2


def choosers_and_chosen(names: dict[int, str]) -> tuple[list[int], list[int]]:
    """The columns that are named like user, and those that are named like item."""
    kinds = {column: kind for column, name in names.items() if (kind := kind_named(name))}
    return [c for c in kinds if kinds[c] in _CHOOSERS], [c for c in kinds if kinds[c] not in _CHOOSERS]


def is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell, re.ASCII))


def is_word(cell: str) -> bool:
    """Neither a number, a list nor a missing value."""
    return not re.match(r"[\[({]|[-+\d.,eE\s;|]*\d$", cell) and not is_number(cell) and cell.lower() not in MISSING


def role_of(name: str) -> int | None:
    """The role that a name such as train_mask or idx_val stands for."""
    words = [word for word in re.split(r"[-_ ]", name.lower()) if word not in _BESIDE_ROLES]
    return ROLES.get(words[0]) if len(words) == 1 else None


def link_role_of(name: str) -> tuple[int | None, bool]:
    """The role of a list of pairs with a name such as valid_neg or test_edges, and whether they are negatives."""
    rest = _BESIDE_LINK_ROLES.sub(" ", name.lower())
    return role_of("_".join(re.findall(r"[^-_ ]+", rest))), any(_BESIDE_LINK_ROLES.findall(name.lower()))
