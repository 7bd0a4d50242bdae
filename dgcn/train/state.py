"""A run's state, and its journey between the ranks and the checkpoint that rank 0 keeps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import gather_bytes, scatter_bytes
from dgcn.runs.assembly import assembled, decode, distributed, encode
from dgcn.runs.checkpoints import Checkpoint, flatten, unflatten
from dgcn.runs.tensor_file import Tensors, file_parts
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

    def sections(self) -> dict[str, Tensors]:
        """What this rank holds of a checkpoint. Collective."""
        sections = {"model": self.model.state_dict(), "rank": self.updater.rank_state()}
        return sections | {"updater": self.updater.optimizer_state(), "best": self.best.weights if self.best else {}}

    @contextmanager
    def gather(
        self, world: Communicator, sections: dict[str, Tensors], identity: dict[str, Any]
    ) -> Iterator[Checkpoint]:
        """Collective: join the ranks' `sections`. Rank 0 alone can read the tensors, and only inside the block."""
        arrived = gather_bytes(world, encode(sections["rank"]))
        sections = sections | {"rank": {}} | {f"rank{rank}": decode(part) for rank, part in enumerate(arrived)}
        progress = {"epoch": self.epoch, "world_size": world.size, "identity": identity}
        if self.best is not None:
            progress |= {"best_epoch": self.best.epoch, "best_merit": self.best.merit}
        with assembled(world, self.model, flatten(sections)) as tensors:
            yield Checkpoint(progress, unflatten(tensors))

    def restore(self, world: Communicator, checkpoint: Checkpoint | None) -> None:
        """Collective: take up rank 0's checkpoint."""
        progress = gather_json(world, checkpoint and checkpoint.progress)[0]
        saved = dict(checkpoint.sections) if checkpoint else {}
        names = [f"rank{rank}" for rank in range(progress["world_size"])]
        sections = {}
        # On the same number of ranks each needs only its own section; otherwise all are shared out anew.
        if len(names) == world.size:
            with together(world):
                parts = [b"".join(file_parts(saved.pop(name, {}))) for name in names]
            sections[names[world.rank]] = decode(scatter_bytes(world, parts))
        sections |= unflatten(distributed(world, self.model, flatten(saved)))
        with together(world):
            self.model.load_state_dict(sections["model"])
            self.updater.load_state(sections.get("updater", {}), [sections.get(name, {}) for name in names])
        self.epoch = progress["epoch"]
        if "best" in sections:
            self.best = Best(progress["best_epoch"], progress["best_merit"], sections["best"])


def copy_weights(model: nn.Module) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
