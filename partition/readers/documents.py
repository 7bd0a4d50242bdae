"""GraphML and node-link JSON: documents that hold a table of vertices and a table of edges."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from dgcn.errors import DataError
from dgcn.partition.files import first_bytes
from dgcn.partition.tables.flags import FileFlags
from dgcn.partition.tables.table import Table
from dgcn.partition.tables.typed import JsonTable, load_json

Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Document:
    path: Path
    vertices: Records
    edges: Records
    directed: bool

    def vertex_table(self, flags: FileFlags) -> Table:
        table = JsonTable([self.path], flags, [self.vertices])
        table.has_own_ids = True
        return table

    def edge_table(self, flags: FileFlags) -> Table:
        """Like a bundle, the document also supplies the direction and the features, where no flag does."""
        context, request = flags.context, flags.context.request
        if not self.edges:
            raise DataError(f"{self.path} has no edges")
        if len(request.edge_lists) > 1 or request.features:
            if str(self.path) not in (request.features, request.labels, request.splits):
                advice = "give it as --features, --labels or --splits too"
                context.note(f"the list of vertices in {self.path} and their attributes were not read; {advice}")
        else:
            trained = context.schema["features"] if context.schema else None
            # To a run that had random features, the attributes are at most its labels.
            width = trained["width"] if trained and trained["random_seed"] is not None else None
            context.request = replace(request, features=flags.name, random_features=request.random_features or width)
        if self.directed and request.directed is None:
            if len(request.edge_lists) > 1:
                raise DataError(
                    f"{self.path} is directed, and the other lists may not be; say --directed or --no-directed"
                )
            context.request = replace(context.request, directed=True)
            context.note(f"{self.path} says that it is directed; --no-directed makes it undirected")
        return JsonTable([self.path], flags, [self.edges])


def open_document(path: Path, kind: str, flags: FileFlags) -> Document | None:
    """`kind` is graphml, node-link, or json for a file that may be node-link."""
    if kind == "json" and not re.match(rb'(?s)\s*\{.*"(nodes|links|edges|multigraph)"\s*:', first_bytes(path)):
        return None
    opened = flags.context.documents
    if path not in opened:
        opened[path] = _read_graphml(path, flags) if kind == "graphml" else _read_node_link(path, flags)
    if opened[path] is None and kind == "node-link":
        raise DataError(f"{path} is not node-link JSON: it needs a list of nodes, and one of edges or links")
    return opened[path]


def _read_node_link(path: Path, flags: FileFlags) -> Document | None:
    """The records are taken as they are, where `node_link_graph` would merge repeated vertices and edges."""
    content = load_json(path, flags.text_blocks)
    if not isinstance(content, dict):
        return None
    key = "edges" if "edges" in content else "links"
    vertices, edges = content.get("nodes"), content.get(key)
    if not (isinstance(vertices, list) and isinstance(edges, list) and vertices):
        return None
    if not all(isinstance(record, dict) for record in (*vertices, *edges)):
        raise DataError(f"{path}: in node-link JSON, each of the nodes and {key} is an object")
    if not any("id" in record for record in vertices):  # As in D3, whose links then count the nodes.
        vertices = [{"id": number, **record} for number, record in enumerate(vertices)]
    for record, field in (
        *((vertex, "id") for vertex in vertices),
        *((e, f) for e in edges for f in ("source", "target")),
    ):
        if isinstance(record.get(field), list):  # A tuple, as in NetworkX's grids.
            record[field] = str(tuple(record[field]))
    unread = [name for name in content if name not in ("nodes", key, "directed", "multigraph") and content[name]]
    _note(path, "node-link JSON", unread, flags)
    return Document(path, vertices, edges, content.get("directed") is True)


def _read_graphml(path: Path, flags: FileFlags) -> Document:
    import networkx

    text = b"".join(flags.text_blocks(path, 1 << 22)).decode().lstrip()
    if len(re.findall(r"<graph[\s>]", text)) > 1:
        raise DataError(f"{path} holds several graphs, or nested ones; save the one to train on")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = networkx.parse_graphml(text, force_multigraph=True)
    except ParseError as error:
        raise DataError(f"{path} is truncated or not XML: {error}") from None
    except (networkx.NetworkXError, KeyError, ValueError, TypeError) as error:
        raise DataError(f"{path} cannot be read as GraphML: {error}") from None
    vertex_defaults, edge_defaults = (graph.graph.pop(f"{part}_default", {}) for part in ("node", "edge"))
    vertices = [_record({"id": vertex}, vertex_defaults | data) for vertex, data in graph.nodes(data=True)]
    edges = [_record({"source": u, "target": v}, edge_defaults | data) for u, v, data in graph.edges(data=True)]
    _note(path, "GraphML", list(graph.graph), flags)
    return Document(path, vertices, edges, graph.is_directed())


def _record(own: dict[str, str], attributes: dict[str, Any]) -> dict[str, Any]:
    """An attribute may have the name of an end or of the id, as igraph's do."""
    return own | {f"data.{name}" if name in own else name: value for name, value in attributes.items()}


def _note(path: Path, layout: str, unread: list[str], flags: FileFlags) -> None:
    flags.context.note(f"{path} was read as {layout}" + f", without {', '.join(map(str, unread[:20]))}" * bool(unread))
