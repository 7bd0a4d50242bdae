"""`--init-from`: another run's weights, with all that must come along with them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dgcn.config.model import ModelOptions
from dgcn.errors import DataError, DgcnError, UsageError
from dgcn.partition.store import Store
from dgcn.runs.graph import is_own, own_request, own_store, require_same_random_features, require_same_vertices
from dgcn.runs.record import MODEL, RECORD, SEEN
from dgcn.runs.seen import Seen
from dgcn.runs.seen_edges import count_seen_edges
from dgcn.runs.stored import StoredRun
from dgcn.runs.weights import Weights, seen_checksum_in


@dataclass(frozen=True)
class Origin:
    weights: Weights
    run: StoredRun | None
    """The one that trained them, if it is known."""
    whole: bool
    """The run itself was named, so the new graph is read as the run's was."""

    @classmethod
    def read(cls, text: str, warn: Callable[[str], None]) -> Origin:
        path = Path(text).expanduser()
        run = run_at(path)
        return cls(Weights.read(path, warn), run, path.is_dir())

    def check(self, store: Store, options: ModelOptions) -> None:
        scaling, source = self.weights.scaling, self.weights.source
        if scaling and not options.rescale:
            raise UsageError(f"the weights in {source} need their rescaling; leave out --no-rescale")
        targets = store.facts.num_classes * (store.facts.task == "regression")
        for name, values in scaling.items():
            if len(values) != (wanted := store.facts.num_features if name.startswith("feature") else targets):
                raise DataError(f"{source} is for another model: {name} has {len(values)} values there, not {wanted}")
        if self.run is not None and self.whole:
            require_same_random_features(self.run, store)
        if self.run is not None and options.embedding_dim:
            require_same_vertices(self.run, store)

    def require_unseen_edges(self, store: Store) -> None:
        """Refuses unless the edges that `store` holds out are new to these weights, and to all they started from."""
        run, visited, advice = self.run, set[Path](), "--eval-every 0 trains without scores"
        while run is not None and run.path.resolve() not in visited:
            visited.add(run.path.resolve())
            try:
                count = count_seen_edges(own_store(run, own_request(run)), store)
                earlier = run_at(Path(origin)) if (origin := run.flags.get("init_from")) else None
            except DgcnError as error:
                raise DataError(f"cannot tell which edges trained {run.path}: {error}; {advice}") from None
            if count:
                raise UsageError(
                    f"{run.path} has seen {count:,} of the edges held out here; split them as it did, with the same "
                    f"--data-seed and --split-fractions, or else {advice}"
                )
            if not origin:
                return
            run = earlier
        raise DataError(f"cannot tell which edges trained {self.weights.source}; {advice}")

    def seen(self, store: Store) -> Seen | None:
        """None if the weights do not tell. `store` is the graph that they are about to be used on."""
        file = self.weights.source
        checksum = None if self.whole else seen_checksum_in(file)
        if checksum is None:
            return None if self.run is None else seen_by(self.run, store)
        beside = (Seen.read(path) for path in [file.resolve().with_name(SEEN)] if path.exists())
        in_this_graph = (Seen.in_split(store, split) for split in range(store.facts.num_splits))
        for candidate in itertools.chain([Seen()], beside, in_this_graph):
            if candidate.checksum == checksum:
                return candidate
        raise DataError(f"cannot tell which vertices trained {file}; put the {SEEN} of its run beside it")


def is_bare_file(path: Path) -> bool:
    return path.suffix == ".safetensors" or path.is_file()


def run_at(path: Path) -> StoredRun | None:
    """The run that `path` is, or whose model it is."""
    if not is_bare_file(path):
        return StoredRun.read(path)
    file = path.resolve()
    return StoredRun.read(file.parent) if file.name == MODEL and file.with_name(RECORD).exists() else None


def seen_by(run: StoredRun, at_hand: Store, later: tuple[Path, ...] = ()) -> Seen:
    """By the run and all that it started from. Format 1 kept no list, so there it is worked out from the graphs.

    `at_hand` spares looking for the run's graph if it is that graph. `later` are the runs that led here.
    """
    if (run.path / SEEN).exists() or not run.flags.get("legacy"):
        return Seen.read(run.path / SEEN)
    try:
        if run.path.resolve() in later:
            raise DataError(f"{run.path} replaced the run that it started from")
        store = at_hand if is_own(run, at_hand) else own_store(run, own_request(run))
        earlier = run_at(Path(origin)) if (origin := run.flags.get("init_from")) else None
    except DgcnError as error:
        raise DataError(f"cannot tell which vertices trained {run.path}: {error}") from None
    before = None if earlier is None else seen_by(earlier, at_hand, (*later, run.path.resolve()))
    return Seen.in_split(store, run.flags.get("split", 0), before)
