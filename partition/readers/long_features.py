"""Features in long form: a row for each vertex, feature and value. What is not listed is 0."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import scipy.sparse

from dgcn.errors import DataError
from dgcn.partition.ids import Ids, VertexIds, as_text, joined, spell
from dgcn.partition.raw import MAX_WIDTH, Context, Features
from dgcn.partition.readers.sparse import SparseMatrix, sparse_features
from dgcn.partition.readers.vertex_files import VertexFile
from dgcn.partition.tables import words
from dgcn.partition.tables.cells import read_ids, read_numbers
from dgcn.partition.tables.table import Table

_FEATURE = frozenset({"feature", "featureid", "featureindex", "featurename", "variable"})
_VALUE = frozenset({"value", "featurevalue"})


def is_long(table: Table) -> bool:
    """Its names suggest it, and a vertex with several rows proves it."""
    if layout := table.flags.get("feature_layout"):
        return layout == "long"
    if table.flags.legacy or len(_columns(table)) < 3 or not _has_usual_names(table):
        return False
    if len((ids := table.sample[_choose_columns(table)[0]]).unique()) == len(ids):
        if len(_columns(table)) > 3 or not len(ids):
            return False
        choices = table.flags.either("feature_layout", "long", "table")
        raise DataError(
            f"{table.name} may have a row for each vertex and feature, or two features for each vertex; say {choices}"
        )
    return True


def _has_usual_names(table: Table) -> bool:
    return bool(table.named(_FEATURE) and table.named(_VALUE))


def _columns(table: Table) -> list[int]:
    row_numbers = table.named(words.ROW_NUMBER)
    return [column for column in range(len(table.names)) if column not in row_numbers]


def _choose_columns(table: Table) -> list[int]:
    """The vertex, the feature and, unless all are 1, the value: by name, or else in that order."""
    columns = _columns(table)
    if len(columns) < 2 or (len(columns) > 3 and not _has_usual_names(table)):
        raise DataError(
            f"{table.name} has {len(columns):,} columns, but the long form has a vertex, a feature and a value"
        )
    chosen = table.flags.peek("id_column")
    own = chosen is not None and table.lookup(chosen) is not None
    ids = [table.column(str(table.flags.get("id_column")), "--id-column")] if own else table.named(words.ID)
    named = [ids[:1], *([c for c in table.named(names) if c not in ids[:1]][:1] for names in (_FEATURE, _VALUE))]
    named = named[: len(columns)]
    free = iter([column for column in columns if [column] not in named])
    return [found[0] if found else next(free) for found in named]


def long_features(table: Table, context: Context) -> VertexFile[Features]:
    """The rows stay in memory, but not the zeros."""
    columns, vertex_parts, feature_parts, value_parts = _choose_columns(table), [], [], []
    doubt = table.doubt(columns[:1], settles_numbers=False)
    for vertices, features, *values in table.chunks(columns):
        vertex_parts.append(read_ids(vertices))
        feature_parts.append(read_ids(features))
        with np.errstate(over="ignore"):
            value_parts.append((read_numbers(values[0]) if values else np.ones(len(vertices))).astype(np.float32))
    if not vertex_parts:
        raise DataError(f"{table.name} has no rows")
    keys, features_named = joined(vertex_parts), joined(feature_parts)
    places, width, names = _feature_places(features_named, table.name, context)
    titles = ", ".join(map(table.title, columns))
    context.note(f"{table.name} was read in long form ({titles}): {width:,} features, which are 0 unless listed")
    if others := [table.title(column) for column in _columns(table) if column not in columns]:
        context.note(f"the other columns of {table.name} ({', '.join(others[:8])}) were ignored")

    def place(ids: VertexIds, positions: np.ndarray) -> Features:
        kept = np.flatnonzero((positions >= 0) & (places >= 0))
        cells = positions[kept].astype(np.int64) * width + places[kept]
        order = np.argsort(cells)
        if len(repeats := np.flatnonzero(np.diff(cells[order]) == 0)):
            row = kept[order[repeats[0]]]
            raise DataError(
                f"{table.name} lists feature {spell(features_named, row)} of vertex {spell(keys, row)} twice"
            )
        entries = np.concatenate(value_parts)[kept], (positions[kept], places[kept])
        matrix = SparseMatrix.from_scipy(table.name, scipy.sparse.coo_matrix(entries, (len(ids), width)))
        return Features(table.name, width, sparse_features(matrix, len(ids), context).blocks, names)

    return VertexFile(table.name, len(keys), keys, place, doubt, complete=False)


def _feature_places(features: Ids, name: str, context: Context) -> tuple[np.ndarray, int, list[str] | None]:
    """Numbers are the features' positions, and names are sorted. A trained run fixes both; −1 is one that it lacks."""
    trained = context.schema["features"] if context.schema else None
    if isinstance(features, np.ndarray) and not (trained and trained["columns"]):
        if not 0 <= features.min() <= features.max() < MAX_WIDTH:
            raise DataError(
                f"{name} numbers features from {features.min()} to {features.max()}, not 0 to {MAX_WIDTH - 1:,}"
            )
        width, names = trained["width"] if trained else int(features.max()) + 1, None
        places = np.where(features < width, features, -1)
    else:
        known = (
            VertexIds(pa.array(trained["columns"] or [], pa.large_string())) if trained else VertexIds.among([features])
        )
        places, width, names = known.find(features), len(known), as_text(known.take(np.arange(len(known)))).to_pylist()
    if unseen := np.count_nonzero(places < 0):
        context.note(f"{unseen:,} rows of {name} name features that the run was not trained on, and were dropped")
    return places, width, names
