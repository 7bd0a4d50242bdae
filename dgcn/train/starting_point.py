"""Where a run starts: at a checkpoint, at another run's weights, afresh, or not at all because it has finished."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dgcn.errors import UsageError
from dgcn.files import read_json
from dgcn.partition.store import Store
from dgcn.train.checkpoints import Checkpoint, read_newest
from dgcn.train.config import TrainConfig
from dgcn.train.loop import finished
from dgcn.train.record import CHECKPOINTS, CONFIG, MODEL, RECORD, SUMMARY, RunRecord, read_versioned

_GRAPH_FACTS = {
    "num_vertices": "the number of vertices",
    "num_edges": "the number of edges",
    "num_features": "the number of features",
    "num_classes": "the number of classes",
    "fingerprint": "the fingerprint of the edges, features, labels and splits",
}
_BETWEEN_JOBS = ("epochs", "timing", "runs", "check_replicas_every", "time_reduction_every")
"""Settings that a resumed run may change without changing what it learns."""


@dataclass(frozen=True)
class Earlier:
    """What `--resume` found."""

    checkpoint: Checkpoint | None = None
    summary: dict[str, Any] | None = None
    """Set if nothing is left to do."""


def make_record(store: Store, config: TrainConfig, world_size: int) -> RunRecord:
    facts = asdict(store.facts)
    identity = {
        **{name: facts[name] for name in _GRAPH_FACTS},
        **config.model.architecture(),
        **config.model.objective(),
        "optimizer": config.updates.optimizer,
        "reducer": config.updates.reducer,
        "seed": config.loop.seed,
    }
    return RunRecord(_as_stored(identity), facts, store.schema, str(store.path.resolve()), world_size)


def find_earlier(run: Path, record: RunRecord, config: TrainConfig, warn: Callable[[str], None]) -> Earlier:
    """Reads and checks, on rank 0; a refusal leaves the folder as it was."""
    if (run / RECORD).exists():
        _refuse_differences(f"cannot resume {run}", RunRecord.read(run).identity, record.identity)
    checkpoint = read_newest(run / CHECKPOINTS, warn)
    if checkpoint is not None:
        action = f"cannot resume from the checkpoint of epoch {checkpoint.epoch} in {run}"
        _refuse_differences(action, checkpoint.progress["identity"], record.identity)

    summary = read_versioned(run / SUMMARY) if (run / SUMMARY).exists() and (run / MODEL).exists() else {}
    saved = checkpoint.epoch if checkpoint else 0
    done = max(saved, summary.get("epochs", 0))
    if done > config.loop.epochs:
        raise UsageError(f"{run} has already done {done} epochs, more than --epochs {config.loop.epochs}")
    if checkpoint is not None or summary:
        _warn_of_changes(run, config, warn)
    up_to_date = summary.get("epochs") == done and (checkpoint is None or saved == done)
    if up_to_date and finished(done, summary.get("best_epoch"), config.loop):
        return Earlier(summary=summary)
    if checkpoint is None and done:
        raise UsageError(f"{run} finished without a checkpoint; go on from its weights in a new run, with --init-from")
    return Earlier(checkpoint)


def inherited_schema(run: Path, config: TrainConfig) -> dict[str, Any] | None:
    """Weights from `--init-from RUN` need that run's feature columns, transforms and classes. A bare file has none."""
    if config.output.init_from is None:
        return None
    origin = Path(config.output.init_from).expanduser()
    if origin.suffix == ".safetensors" or origin.is_file():
        return None
    if config.output.resume and (run / RECORD).exists():
        return RunRecord.read(run).schema  # the origin may have gone since
    theirs = RunRecord.read(origin)
    _refuse_differences(f"cannot start from {origin}", theirs.identity, _as_stored(config.model.architecture()))
    return theirs.schema


def _warn_of_changes(run: Path, config: TrainConfig, warn: Callable[[str], None]) -> None:
    earlier = read_json(run / CONFIG) if (run / CONFIG).exists() else {}
    current = asdict(config.model) | asdict(config.updates) | asdict(config.loop)
    current |= {"dtype": config.product.dtype, "activation_bits": config.product.activation_bits}
    for name in _BETWEEN_JOBS:
        if name != "epochs" or config.loop.lr_schedule == "constant":
            current.pop(name, None)
    if changes := _differences(earlier, _as_stored(current)):
        warn(f"the settings of {run} have changed: {changes}")


def _refuse_differences(action: str, earlier: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if differences := _differences(earlier, current):
        raise UsageError(f"{action}: {differences}")


def _differences(earlier: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """A setting that an older release did not record is no difference."""
    return "; ".join(
        f"{_GRAPH_FACTS.get(name, '--' + name.replace('_', '-'))} was {earlier[name]} and is now {value}"
        for name, value in current.items()
        if earlier.get(name, value) != value
    )


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings))
