"""What a run says about its model and its data, and the graph that a prediction is for."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dgcn.comm import Communicator, gather_json, together
from dgcn.errors import DataError, DgcnError
from dgcn.partition import ensure_store
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import Store, open_store
from dgcn.train.config import make_parser
from dgcn.train.config_file import read_defaults
from dgcn.train.record import CONFIG, RunRecord

_SAME_GRAPH = {"root", "order", "memory"}
"""Flags that find or store a graph without changing it."""


@dataclass(frozen=True)
class TrainedRun:
    path: Path
    record: RunRecord
    flags: dict[str, Any]

    @classmethod
    def read(cls, world: Communicator, path: Path) -> TrainedRun:
        """Collective. Only rank 0 needs to see the folder."""
        found = None
        with together(world):
            if world.rank == 0:
                record, parser = RunRecord.read(path), make_parser()
                found = asdict(record), vars(parser.parse_args([])) | read_defaults(str(path / CONFIG), parser)
        fields, flags = gather_json(world, found)[0]
        return cls(path, RunRecord(**fields), flags)

    @property
    def class_names(self) -> list[str] | list[int]:
        """Numbers, if that loses nothing."""
        names = self.record.schema["class_names"]
        return list(map(int, names)) if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names) else names

    def open_graph(self, request: GraphRequest, show_progress: bool) -> Store:
        """The graph that `request` names. If it names none, the run's own, but for what it changes."""
        if request.graph is None and request.edges is None:
            usual = asdict(GraphRequest())
            changes = {name: value for name, value in asdict(request).items() if value != usual[name]}
            # The run's vertex order may have been cut for one grid.
            saved: dict[str, Any] = {name: self.flags[name] for name in usual} | {"order": None}
            request = GraphRequest(**saved | changes)
            request.check()
            if changes.keys() <= _SAME_GRAPH:
                return self._open_own_graph(request, show_progress)
        return ensure_store(request, schema=self.record.schema, show_progress=show_progress)

    def _open_own_graph(self, request: GraphRequest, show_progress: bool) -> Store:
        with suppress(DataError):
            if self._is_own(store := open_store(self.record.store)):
                return store
        try:
            schema = self.record.schema if self.flags["init_from"] else None
            store = ensure_store(request, schema=schema, show_progress=show_progress)
        except DgcnError as error:
            raise DataError(
                f"the graph of {self.path} is no longer where it was ({error}); name it with --graph"
            ) from None
        if not self._is_own(store):
            name = request.graph or request.edges
            raise DataError(
                f"{name} has changed since {self.path} was trained; name it with --graph or --edges to use it"
            )
        return store

    def _is_own(self, store: Store) -> bool:
        return store.facts.fingerprint == self.record.facts["fingerprint"]
