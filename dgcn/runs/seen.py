"""The vertices that a run's weights have learned from, which may then not score them.

They are kept as ascending 64-bit marks. A vertex has one from its id, and one from its features, which outlasts
renumbering.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from xxhash import xxh3_128

from dgcn.comm import Communicator, gather_json
from dgcn.comm.owners import ask_owners, to_owners
from dgcn.comm.transfer import scatter_stream
from dgcn.errors import DataError
from dgcn.partition.hashing import among, distinct, mix
from dgcn.partition.orders import even_bounds
from dgcn.partition.source import TEST, TRAIN, VALIDATION
from dgcn.partition.spill import spans
from dgcn.partition.store import Store
from dgcn.runs.assembly import spooled
from dgcn.runs.tensor_file import LazyTensor, TensorFile, file_parts

_VERTICES_AT_ONCE = 1 << 18


def _listed(*parts: np.ndarray) -> LazyTensor:
    return LazyTensor.of(torch.from_numpy(distinct(np.concatenate([np.empty(0, np.uint64), *parts]))))


@dataclass(frozen=True)
class Seen:
    """A whole list, as rank 0 reads and writes it. One that lies in a file is read in chunks."""

    trained: LazyTensor = field(default_factory=_listed)
    validated: LazyTensor = field(default_factory=_listed)
    """These chose the best weights."""

    @classmethod
    def in_split(cls, store: Store, split: int, earlier: Seen | None = None) -> Seen:
        """For weights that came without a list. It is made in memory, and includes all of `earlier`."""
        found = [[marks.load().numpy() for marks in (earlier or cls()).lists]]
        for span in spans(store.facts.num_vertices, _VERTICES_AT_ONCE):
            found.append(_by_role(marks_of(store, *span), store.read_vertices(*span).splits[:, split]))
        return cls(*(_listed(*parts) for parts in zip(*found, strict=True)))

    @property
    def lists(self) -> tuple[LazyTensor, LazyTensor]:
        return self.trained, self.validated

    @cached_property
    def checksum(self) -> str:
        """The model's file holds it too, which ties a copy of the weights to their list."""
        digest = xxh3_128(b"%d:" % self.trained.shape.numel())
        for marks in self.lists:
            for part in marks.octets():
                digest.update(part)
        return digest.hexdigest()

    def file(self) -> Iterator[bytes]:
        checksum = LazyTensor.of(torch.tensor(list(bytes.fromhex(self.checksum)), dtype=torch.uint8))
        return file_parts({"trained": self.trained, "validated": self.validated, "checksum": checksum})

    @classmethod
    def read(cls, path: Path) -> Seen:
        try:
            tensors = TensorFile(path).tensors()
            seen = cls(tensors["trained"], tensors["validated"])
            if any(marks.dtype != torch.uint64 or len(marks.shape) != 1 for marks in seen.lists):
                raise DataError("it does not hold lists of marks")
            if b"".join(tensors["checksum"].octets()).hex() != seen.checksum:
                raise DataError("its checksum does not match")
        except OSError as error:
            raise DataError(f"cannot read {path}, which lists the vertices that trained: {error.strerror}") from None
        except (KeyError, DataError) as error:
            raise DataError(f"{path} is damaged: {error}") from None
        return seen


class SharedSeen:
    """Rank 0's `seen`, of which each rank keeps one range of marks. Building one and every call are collective."""

    def __init__(self, world: Communicator, seen: Seen) -> None:
        self._world, self._bounds = world, even_bounds(2**64, world.size)
        self.is_empty = not gather_json(world, seen.trained.shape.numel())[0]
        self._lists = [np.frombuffer(scatter_stream(world, self._by_owner(marks)), np.uint64) for marks in seen.lists]

    def spoils(self, marks: np.ndarray, splits: np.ndarray) -> np.ndarray:
        """Which entries of some vertices' `splits` would score the weights on what they have seen."""
        held_out = np.flatnonzero(((splits == VALIDATION) | (splits == TEST)).any(1))
        trained, validated = found = np.zeros((2, len(splits), 1), bool)
        for answers, own in zip(found, self._lists, strict=True):
            hits = ask_owners(self._world, marks[held_out].ravel(), self._bounds, partial(among, ascending=own))
            answers[held_out, 0] = hits.reshape(-1, 2).any(1)
        return ((splits == VALIDATION) & trained) | ((splits == TEST) & (trained | validated))

    def add(self, marks: np.ndarray, roles: np.ndarray) -> None:
        arrived = [to_owners(self._world, part, self._bounds) for part in _by_role(marks, roles)]
        self._lists = [distinct(np.concatenate(parts)) for parts in zip(self._lists, arrived, strict=True)]

    def whole(self, folder: Path | None, stack: ExitStack) -> Seen:
        """On rank 0, in files in `folder` that last as long as `stack`. It is empty on the other ranks."""
        files = [stack.enter_context(spooled(self._world, marks.tobytes(), folder)) for marks in self._lists]
        if self._world.rank:
            return Seen()
        return Seen(*(LazyTensor.in_file(file, 0, torch.Size([ends[-1] // 8]), torch.uint64) for file, ends in files))

    def _by_owner(self, marks: LazyTensor) -> Iterator[tuple[int, bytes]]:
        for chunk in map(torch.Tensor.numpy, marks.chunks()):
            cuts = np.searchsorted(chunk, np.array(self._bounds[1:-1], np.uint64))
            yield from enumerate(part.tobytes() for part in np.split(chunk, cuts))


def marks_of(store: Store, start: int, stop: int) -> np.ndarray:
    """[vertices, 2]; 0 is no mark."""
    return np.stack([mix(store.read_keys(start, stop)), store.read_signatures(start, stop)], axis=1)


def _by_role(marks: np.ndarray, roles: np.ndarray) -> list[np.ndarray]:
    return [marks[(roles == role)[:, None] & (marks != 0)] for role in (TRAIN, VALIDATION)]
