"""How training and prediction both start: all ranks with the same flags and the same graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dgcn._util.flags import Tag, spelled
from dgcn.comm import Communicator, require_same
from dgcn.config.settings import training_flags
from dgcn.launch import outside_timeout
from dgcn.partition.identity import identity_of
from dgcn.partition.store import Store
from dgcn.runs.console import Console


def require_same_flags(world: Communicator, flags: Mapping[str, Any]) -> None:
    own = training_flags(Tag.PER_RANK | Tag.PATH)
    shared = {spelled(name): value for name, value in flags.items() if name not in own}
    require_same(world, "arguments", shared)


def open_everywhere(world: Communicator, open_here: Callable[[], Store], console: Console) -> Store:
    """Collective. `open_here` may take long, since it may have to write the store first."""
    store = outside_timeout(world, open_here)
    facts = store.facts
    require_same(world, "data", identity_of(store, world.size))
    sizes = [f"{facts.num_vertices:,} vertices", f"{facts.num_edges:,} edges", f"{facts.num_features:,} features"]
    if facts.has_labels:
        sizes.append(f"{facts.num_classes:,} {'classes' if facts.task == 'multiclass' else 'targets'}")
    console.say("graph", ", ".join(sizes))
    console.say("store", str(store.path))
    for note in store.notes:
        console.say("note", note)
    for warning in store.warnings:
        console.warn(warning)
    return store
