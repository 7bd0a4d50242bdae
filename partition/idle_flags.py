"""Refusing the flags that nothing in this graph's files would heed."""

from __future__ import annotations

from dgcn._util.flags import declared, spelled
from dgcn.errors import UsageError
from dgcn.partition.raw import Context, RawGraph
from dgcn.partition.request import GraphRequest, per_file_flags


def refuse_idle_flags(asked: GraphRequest, graph: RawGraph, context: Context) -> None:
    """`asked` is the request before a named graph or a trained run added to it."""
    if asked.legacy:
        return
    for name, each in declared(GraphRequest).items():
        if each.needs and getattr(asked, name) is not None and name not in context.used:
            items = asked.items(name) if name in per_file_flags() else [""]
            if idle := [item for item in items if f"{name} {item}" not in context.used]:
                which = repr(idle[0]) if len(items) > 1 or "=" in idle[0] else "it"
                raise _idle(name, f"{which} needs {each.needs}")
    for name in ("header", "no_header"):
        for table in filter(None, (getattr(asked, name) or "").split(",")):
            if f"{name} {table}" not in context.used:
                raise _idle(name, "no table is read that way" if table == "all" else f"{table} names no such table")
    stored = graph.settled
    directed = stored["directed"] if stored else graph.edges.meaning == "pyg"
    if asked.reverse and not (directed if context.request.directed is None else context.request.directed):
        raise _idle("reverse", "the edges are undirected unless you say --directed")
    for role in (item.partition("=")[0] for item in asked.array or ()):
        if f"array {role}" not in context.used:
            raise _idle("array", f"the {role} come from no .npz, .pt or .mat file of named arrays")
    if asked.features_from_edges and ("features_from_edges" not in context.used or asked.random_features):
        raise _idle("features_from_edges", "it needs edge_attr or OGB's edge-feat, and no --random-features")
    if stored is None:
        unseeded = "data_seed" not in context.used and asked.order in ("natural", "community")
        if asked.data_seed and unseeded and context.schema is None:  # A trained run may have brought its seed along.
            raise _idle("data_seed", "nothing is drawn")
        return
    name = graph.edges.name
    if asked.directed and not directed:
        raise UsageError(f"{name} was stored undirected, so it cannot be --directed; start from the original files")
    if asked.duplicates not in (None, stored["duplicates"]) and not (directed and asked.directed is False):
        raise _idle("duplicates", f"{name} has had its repeated edges merged")
    reseeded = asked.data_seed not in (0, stored["data_seed"]) and "data_seed" not in context.used
    if reseeded and asked.order not in ("balanced", "random", "metis"):
        raise _idle("data_seed", f"{name} has its splits and features, and --split-fractions draws new splits")


def _idle(name: str, reason: str) -> UsageError:
    return UsageError(f"{spelled(name)} would change nothing: {reason}")
