"""A run's state, and its journey between the ranks and the checkpoint that rank 0 keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import nn

from dgcn.comm import Communicator, gather_json
from dgcn.train.checkpoints import Checkpoint, Tensors, encode, flatten, unflatten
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

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.model.state_dict().values())

    def gather(self, world: Communicator) -> Checkpoint:
        """Collective. Only rank 0's result has every rank's section."""
        own = encode(self.updater.rank_state())
        arrived = _exchange(world, [own if peer == 0 else b"" for peer in range(world.size)])
        sections = {f"rank{rank}": safetensors.torch.load(part) for rank, part in enumerate(arrived) if part}
        sections |= {"model": dict(self.model.state_dict()), "updater": self.updater.shared_state()}
        progress: dict[str, float] = {"epoch": self.epoch, "world_size": world.size}
        if self.best is not None:
            sections["best"] = self.best.weights
            progress |= {"best_epoch": self.best.epoch, "best_merit": self.best.merit}
        return Checkpoint(progress, sections)

    def restore(self, world: Communicator, checkpoint: Checkpoint | None) -> bool:
        """Collective: take up rank 0's checkpoint, if it has one."""
        progress = gather_json(world, checkpoint and checkpoint.progress)[0]
        if progress is None:
            return False
        parts = [b""] * world.size
        if checkpoint is not None:
            # On the same number of ranks each needs only its own section; otherwise all are shared out anew.
            parts = [_for_rank(checkpoint, rank, progress["world_size"] == world.size) for rank in range(world.size)]
        sections = unflatten(safetensors.torch.load(_exchange(world, parts)[0]))
        self.model.load_state_dict(sections["model"])
        by_rank = [sections.get(f"rank{rank}", {}) for rank in range(progress["world_size"])]
        self.updater.load_state(sections.get("updater", {}), by_rank)
        self.epoch = progress["epoch"]
        if "best" in sections:
            self.best = Best(progress["best_epoch"], progress["best_merit"], sections["best"])
        return True


def copy_weights(model: nn.Module) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def share_weights(world: Communicator, weights: Tensors | None) -> Tensors:
    """Rank 0's weights, on every rank."""
    content = b"" if weights is None else encode(weights)
    return safetensors.torch.load(_exchange(world, [content] * world.size)[0])


def _for_rank(checkpoint: Checkpoint, rank: int, own_only: bool) -> bytes:
    def needed(section: str) -> bool:
        return not (own_only and section.startswith("rank")) or section == f"rank{rank}"

    return encode(flatten({name: tensors for name, tensors in checkpoint.sections.items() if needed(name)}))


def _exchange(world: Communicator, parts: Sequence[bytes]) -> list[bytes]:
    sent, ones = [len(part) for part in parts], [1] * world.size
    counts = torch.empty(world.size, dtype=torch.int64, device=world.device)
    world.all_to_all(counts, torch.tensor(sent, device=world.device), ones, ones, kind="control").wait()
    joined = bytearray().join(parts)
    outgoing = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0, dtype=torch.uint8)
    received = counts.tolist()
    incoming = torch.empty(sum(received), dtype=torch.uint8, device=world.device)
    world.all_to_all(incoming, outgoing.to(world.device), received, sent, kind="control").wait()
    return [part.numpy().tobytes() for part in incoming.cpu().split(received)]
