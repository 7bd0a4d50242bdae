"""A run's state, and its journey between the ranks and the checkpoint that rank 0 keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import scatter_stream
from dgcn.reducers.saving import shared_out
from dgcn.runs.assembly import assembled, decode, distributed, encode, spooled
from dgcn.runs.checkpoints import Checkpoint, flatten, unflatten
from dgcn.runs.tensor_file import LazyTensors, TensorFile, Tensors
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
        self, world: Communicator, sections: dict[str, Tensors], identity: dict[str, Any], folder: Path | None
    ) -> Iterator[Checkpoint]:
        """Collective: join the ranks' `sections`. Rank 0 alone can read the tensors, and only inside the block."""
        progress = {"epoch": self.epoch, "world_size": world.size, "identity": identity}
        if self.best is not None:
            progress |= {"best_epoch": self.best.epoch, "best_merit": self.best.merit}
        with (
            spooled(world, encode(sections["rank"]), folder) as (file, bounds),
            assembled(world, self.model, flatten(sections | {"rank": {}})) as tensors,
        ):
            spans = enumerate(pairwise(bounds) if world.rank == 0 else ())
            by_rank = {f"rank{rank}": TensorFile(file, range(*span)).tensors() for rank, span in spans}
            yield Checkpoint(progress, unflatten(tensors) | by_rank)

    def restore(self, world: Communicator, checkpoint: Checkpoint | None) -> None:
        """Collective: take up rank 0's checkpoint."""
        progress = gather_json(world, checkpoint and checkpoint.progress)[0]
        saved = dict(checkpoint.sections) if checkpoint else {}
        by_rank = [_Loading(saved.pop(f"rank{rank}", {})) for rank in range(progress["world_size"])]
        states = shared_out(by_rank, world.size, range(world.size))
        own = decode(scatter_stream(world, enumerate(map(encode, states))))
        sections = unflatten(distributed(world, self.model, flatten(saved)))
        with together(world):
            self.model.load_state_dict(sections["model"])
            self.updater.load_state(sections.get("updater", {}), own)
        self.epoch = progress["epoch"]
        if "best" in sections:
            self.best = Best(progress["best_epoch"], progress["best_merit"], sections["best"])


class _Loading(Mapping[str, Tensor]):
    """Reads a tensor each time that it is asked for, and keeps none."""

    def __init__(self, tensors: LazyTensors) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def copy_weights(model: nn.Module) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
