"""A store as a run sees it: features in the model's units, and no held-out vertex that its weights have seen."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import gather_bytes
from dgcn.partition.source import TEST, VALIDATION, EdgeRows, GraphFacts, VertexRows
from dgcn.partition.store import Store
from dgcn.runs.scaling import Scaling, scale_features
from dgcn.runs.seen import Seen


@dataclass(frozen=True)
class PreparedGraph:
    """A `GraphSource`."""

    store: Store
    scaling: Scaling
    seen: Seen
    has_features: bool = True
    """False for a model that does not read them."""

    @property
    def facts(self) -> GraphFacts:
        return self.store.facts if self.has_features else replace(self.store.facts, num_features=0)

    def slice_bounds(self, slices: int) -> list[int]:
        return self.store.slice_bounds(slices)

    def read_edges(self, start: int, stop: int) -> EdgeRows:
        return self.store.read_edges(start, stop)

    def read_features(self, start: int, stop: int) -> np.ndarray:
        if not self.has_features:
            return np.empty((stop - start, 0), np.float32)
        return scale_features(self.store.read_features(start, stop), self.scaling)

    def read_vertices(self, start: int, stop: int) -> VertexRows:
        rows = self.store.read_vertices(start, stop)
        rows.splits[self.seen.spoils(self.store, start, stop, rows.splits)] = 0
        return rows

    def account(self, world: Communicator, split: int) -> tuple[Seen, dict[str, int]]:
        """What training on this split will have seen, on rank 0, and how many vertices it withholds. Collective."""
        start, stop = self.slice_bounds(world.size)[world.rank : world.rank + 2]
        with together(world):
            roles = self.store.read_vertices(start, stop).splits[:, split]
            kept = self.read_vertices(start, stop).splits[:, split]
            own = Seen.among(self.store, start, stop, kept)
        lost = gather_json(world, np.bincount(roles[roles != kept], minlength=TEST + 1).tolist())
        withheld = {name: sum(counts[role] for counts in lost) for name, role in (("val", VALIDATION), ("test", TEST))}
        return Seen.union(self.seen, *map(Seen.decode, gather_bytes(world, own.encode()))), withheld
