"""A run's state, and its journey between the ranks and the checkpoint that rank 0 keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import broadcast_bytes, gather_bytes, scatter_bytes
from dgcn.runs.checkpoints import Checkpoint, Tensors, decode, encode, flatten, unflatten
from dgcn.train.updates import Updater


@dataclass(frozen=True)
class Best:
    epoch: int
    merit: float
    weights: Tensors


@dataclass
class TrainingState:
    model: nn.Module
    updater: Updater
    epoch: int = 0
    best: Best | None = None

    @property
    def best_epoch(self) -> int | None:
        return None if self.best is None else self.best.epoch

    def gather(self, world: Communicator, identity: dict[str, Any]) -> Checkpoint:
        """Collective. Only rank 0's result has the ranks' sections."""
        arrived = gather_bytes(world, encode(self.updater.rank_state()))
        sections = {f"rank{rank}": decode(part) for rank, part in enumerate(arrived)}
        sections |= {"model": dict(self.model.state_dict()), "updater": self.updater.shared_state()}
        progress = {"epoch": self.epoch, "world_size": world.size, "identity": identity}
        if self.best is not None:
            sections["best"] = self.best.weights
            progress |= {"best_epoch": self.best.epoch, "best_merit": self.best.merit}
        return Checkpoint(progress, sections)

    def restore(self, world: Communicator, checkpoint: Checkpoint | None) -> None:
        """Collective: take up rank 0's checkpoint."""
        progress = gather_json(world, checkpoint and checkpoint.progress)[0]
        saved = dict(checkpoint.sections) if checkpoint else {}
        names = [f"rank{rank}" for rank in range(progress["world_size"])]
        sections = {}
        # On the same number of ranks each needs only its own section; otherwise all are shared out anew.
        if len(names) == world.size:
            sections[names[world.rank]] = decode(scatter_bytes(world, [encode(saved.pop(name, {})) for name in names]))
        sections |= unflatten(decode(broadcast_bytes(world, encode(flatten(saved)))))
        with together(world):
            self.model.load_state_dict(sections["model"])
            self.updater.load_state(sections.get("updater", {}), [sections.get(name, {}) for name in names])
        self.epoch = progress["epoch"]
        if "best" in sections:
            self.best = Best(progress["best_epoch"], progress["best_merit"], sections["best"])


def copy_weights(model: nn.Module) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
