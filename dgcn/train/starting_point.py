"""Where a run starts: at a checkpoint, at another run's weights, or afresh."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from dgcn.comm import Communicator, together
from dgcn.errors import UsageError
from dgcn.partition.store import Store
from dgcn.train.checkpoints import Checkpoint, read_newest
from dgcn.train.config import TrainConfig
from dgcn.train.console import Console
from dgcn.train.run_folder import CHECKPOINTS, RECORD, SUMMARY, RunFolder, RunRecord
from dgcn.train.state import Tensors, share_weights
from dgcn.train.weights import read_weights


def make_record(store: Store, config: TrainConfig) -> RunRecord:
    facts = store.facts
    identity = {
        "the number of vertices": facts.num_vertices,
        "the number of edges": facts.num_edges,
        "the number of features": facts.num_features,
        "the graph's fingerprint": facts.fingerprint,
        **config.model.architecture(),
        **config.model.objective(),
        "optimizer": config.updates.optimizer,
        "reducer": config.updates.reducer,
        "seed": config.loop.seed,
    }
    return RunRecord(identity, asdict(facts), store.schema, str(Path(store.path).resolve()))


def find_checkpoint(folder: RunFolder, record: RunRecord, config: TrainConfig, console: Console) -> Checkpoint | None:
    """The checkpoint that `--resume` continues from, on rank 0."""
    earlier = folder.earlier_record()
    if earlier is None:
        return None
    _refuse_differences(f"cannot resume {folder.path}", earlier.identity, record.identity)
    checkpoint = read_newest(folder.path / CHECKPOINTS, console.warn)
    if checkpoint is None and (folder.path / SUMMARY).exists():
        raise UsageError(f"{folder.path} holds a finished run with no checkpoint; use --overwrite or --init-from")
    if checkpoint is not None and checkpoint.progress["epoch"] > config.loop.epochs:
        done = checkpoint.progress["epoch"]
        raise UsageError(f"{folder.path} has already done {done} epochs, more than --epochs {config.loop.epochs}")
    return checkpoint


def initial_weights(world: Communicator, model: Any, config: TrainConfig) -> Tensors:
    """The weights that `--init-from` names, on every rank."""
    weights = None
    with together(world):
        if world.rank == 0:
            run = Path(str(config.output.init_from)).expanduser()
            if (run / RECORD).exists():
                _refuse_differences(f"cannot start from {run}", RunRecord.read(run).identity, config.model.architecture())
            weights = read_weights(run, model)
    return share_weights(world, weights)


def _refuse_differences(action: str, earlier: dict[str, Any], current: dict[str, Any]) -> None:
    differences = [
        f"{name if ' ' in name else '--' + name.replace('_', '-')} was {earlier[name]} and is now {value}"
        for name, value in current.items()
        if earlier.get(name, value) != value
    ]
    if differences:
        raise UsageError(f"{action}: {'; '.join(differences)}")
