"""What a job must share with the run that it resumes, repeats or starts from, and how far that run has come."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dgcn._util.files import read_json
from dgcn._util.flags import Tag, spelled
from dgcn.config.settings import training_flags
from dgcn.errors import DataError, UsageError
from dgcn.partition.store import Store
from dgcn.runs.checkpoints import Checkpoint, read_newest
from dgcn.runs.graph import is_own
from dgcn.runs.record import CHECKPOINTS, CONFIG, RECORD, RunRecord
from dgcn.runs.stored import StoredRun, read_summary
from dgcn.runs.weights import is_described
from dgcn.train.config import TrainConfig
from dgcn.train.loop import finished

_TITLES = {
    "num_vertices": "the number of vertices",
    "num_edges": "the number of edges",
    "num_features": "the number of features",
    "num_classes": "the number of classes",
    "fingerprint": "the fingerprint of the edges, features, labels and splits",
    "vertices": "the digest of the ids that the embedding's rows stand for",
    "scaling": "the digest of the features' and targets' scaling",
    "reducer_options": "the reducer",
    "init_sha256": "the checksum of the first weights",
}


@dataclass(frozen=True)
class Earlier:
    """What `--resume` found."""

    checkpoint: Checkpoint | None = None
    summary: dict[str, Any] | None = None
    """Set if nothing is left to do."""


def make_identity(store: Store, config: TrainConfig) -> dict[str, Any]:
    """What a resumed run must share, as far as the flags and the store tell."""
    facts = {name: getattr(store.facts, name) for name in _TITLES if hasattr(store.facts, name)}
    flags = config.flags()
    return _as_stored(
        facts | config.model.architecture() | {name: flags[name] for name in training_flags(Tag.IDENTITY)}
    )


def find_earlier(run: Path, identity: dict[str, Any], config: TrainConfig, warn: Callable[[str], None]) -> Earlier:
    """Reads and checks, on rank 0; a refusal leaves the folder as it was."""
    if (run / RECORD).exists():
        _refuse_differences(f"cannot resume {run}", RunRecord.read(run).identity, identity)
    checkpoint = read_newest(run / CHECKPOINTS, warn)
    if checkpoint is not None:
        require_own_checkpoint(run, checkpoint, identity)

    summary = read_summary(run)
    saved = checkpoint.epoch if checkpoint else 0
    done = max(saved, summary.get("epochs", 0))
    if done > config.loop.epochs:
        raise UsageError(f"{run} has already done {done} epochs, more than --epochs {config.loop.epochs}")
    changes = _changes(run, config) if checkpoint is not None or summary else ""
    up_to_date = summary.get("epochs") == done and (checkpoint is None or saved == done) and is_described(run)
    if up_to_date and finished(done, summary.get("best_epoch"), config.loop):
        if changes:
            raise UsageError(f"{run} has finished, so nothing would come of this without more --epochs: {changes}")
        return Earlier(summary=summary)
    if checkpoint is None and done:
        raise UsageError(f"{run} finished without a checkpoint; go on from its weights in a new run, with --init-from")
    if changes:
        warn(f"the settings of {run} have changed: {changes}")
    return Earlier(checkpoint)


def require_own_checkpoint(run: Path, checkpoint: Checkpoint, identity: dict[str, Any]) -> None:
    action = f"cannot resume from the checkpoint of epoch {checkpoint.epoch} in {run}"
    _refuse_differences(action, {"scaling": None} | checkpoint.progress["identity"], identity)


def require_same_model(origin: StoredRun, config: TrainConfig) -> None:
    ours = _as_stored(config.model.architecture())
    _refuse_differences(f"cannot start from {origin.path}", origin.record.identity, ours)


def require_repeat(run: StoredRun, store: Store, init_sha256: str | None, config: TrainConfig) -> None:
    """`--config RUN` with nothing said about the data."""
    if not is_own(run, store):
        raise DataError(
            f"{config.data.name} has changed since {run.path} was trained, so this would not repeat it; name it with "
            f"--graph or --edges to train on it as it is now, or give the run's store, --graph {run.record.store}"
        )
    if run.record.identity.get("init_sha256") not in (None, init_sha256):
        raise DataError(
            f"the weights in {config.output.init_from} have changed since {run.path} started from them; name them "
            "with --init-from to use them as they are now"
        )


def _changes(run: Path, config: TrainConfig) -> str:
    earlier = read_json(run / CONFIG) if (run / CONFIG).exists() else {}
    current = asdict(config.model) | asdict(config.updates) | asdict(config.loop) | asdict(config.product)
    for name in (*training_flags(Tag.FREE), *(["epochs"] if config.loop.lr_schedule == "constant" else [])):
        current.pop(name, None)
    # The first weights are past changing. A path that differs only because the old one has gone is a move.
    origin, now = earlier.get("init_from"), config.reproducible_flags()["init_from"]
    if earlier and now != origin and (origin is None or Path(origin).exists()):
        _refuse_differences(f"cannot resume {run}", earlier, {"init_from": now})
    _refuse_differences(f"cannot resume {run}", earlier, {"init": config.model.init})
    return _differences(earlier, _as_stored(current))


def _refuse_differences(action: str, earlier: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if differences := _differences(earlier, current):
        raise UsageError(f"{action}: {differences}")


def _differences(earlier: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """A setting that an older release did not record is no difference, unless that release had it fixed."""
    earlier = {"aggr": "mean", "edge_dropout": 0.0, "embedding_dim": 0, "decoder": "dot", **earlier}
    return "; ".join(
        f"{_TITLES.get(name, spelled(name))} was {earlier[name]} and is now {value}"
        for name, value in current.items()
        if earlier.get(name, value) != value
    )


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings))
