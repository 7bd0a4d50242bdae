"""The graph that a trained run is applied to."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from dgcn._util.flags import Tag, declared, rivals
from dgcn.errors import DataError, UsageError
from dgcn.partition import ensure_store
from dgcn.partition.ready import settled_flags
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import Store, is_store, open_store
from dgcn.runs.graph import is_own, own_request, own_store
from dgcn.runs.stored import StoredRun


def open_graph(run: StoredRun, request: GraphRequest, with_labels: bool, show_progress: bool) -> Store:
    """The graph that `request` names. If it names none, the run's own, but for what it changes."""
    own = own_request(run)
    if request.split_fractions not in (None, own.split_fractions):
        raise UsageError("a trained run draws no splits; leave out --split-fractions")
    if not request.names_graph:
        usual = asdict(GraphRequest())
        changes = {name: value for name, value in asdict(request).items() if value != usual[name]}
        request = replace(own, **{name: usual[name] for name in rivals(GraphRequest, changes)} | changes)
        request.check()
        if changes.keys() <= declared(GraphRequest, tagged=Tag.SAME_GRAPH).keys():
            try:
                return own_store(run, request, show_progress)
            except DataError as error:
                raise DataError(f"{error}; name the graph to use with --graph or --edges") from None
    elif run.record.facts["task"] == "link":
        request = _with_all_edges(request)
    elif with_labels:
        request = _drawing_as(own, request)
    return ensure_store(request, schema=run.record.schema, show_progress=show_progress)


def has_real_splits(run: StoredRun, store: Store) -> bool:
    """Splits that were drawn for another graph say nothing about the run."""
    return is_own(run, store) or not settled_flags(store)["split_fractions"]


def _with_all_edges(request: GraphRequest) -> GraphRequest:
    """Nothing is scored, so a new graph holds no edges out, unless it is a store that already has."""
    path = Path(request.graph or "").expanduser()
    if request.splits or (request.graph and is_store(path) and open_store(path).facts.task == "link"):
        return request
    return replace(request, split_fractions="1,0,0")


def without_table_flags(request: GraphRequest) -> GraphRequest:
    """If no graph is named, the flags that say how to read a table are for `--pairs` alone."""
    if request.names_graph:
        return request
    flags = declared(GraphRequest)
    names = ["unknown_vertices", *(name for name, each in flags.items() if each.group == flags["header"].group)]
    return replace(request, **{name: flags[name].default for name in names})


def _drawing_as(own: GraphRequest, request: GraphRequest) -> GraphRequest:
    """The files may be the run's own in a new place, which only the same draw can show."""
    stored = request.graph is not None and is_store(Path(request.graph).expanduser())
    if request.splits or request.split_column or (stored and not own.split_fractions):
        return request
    seed = request.data_seed or own.data_seed
    return replace(request, split_fractions=own.split_fractions, data_seed=seed, legacy=own.legacy)
