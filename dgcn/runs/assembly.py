"""Tensors between the ranks and rank 0's files, which hold sharded tables whole and in their original order.

A table travels in chunks. It is known by its name, which is that of a sharded parameter or ends in "/" and that name,
as the names of its best weights and its optimiser's state do. Every function that takes `world` is collective.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import safetensors.torch
import torch
from torch import Tensor, nn

from dgcn._util.files import write_error
from dgcn.comm import Communicator, exchange, gather_json, together
from dgcn.comm.sharded import ShardedParameter
from dgcn.comm.transfer import ROUND_BYTES, broadcast_bytes, gather_stream
from dgcn.errors import DataError
from dgcn.runs.tensor_file import LazyTensor, LazyTensors, Tensors, file_parts, row_spans


def encode(tensors: Mapping[str, Tensor]) -> bytes:
    return b"".join(file_parts({name: LazyTensor.of(tensor) for name, tensor in tensors.items()}))


def decode(content: bytes) -> Tensors:
    return safetensors.torch.load(content)


@contextmanager
def spooled(world: Communicator, own: bytes, folder: Path | None) -> Iterator[tuple[IO[bytes], list[int]]]:
    """All ranks' bytes in a file of rank 0, and where each rank's start and stop in it.

    A small file is in memory, and a large one lies without a name in rank 0's `folder`.
    """
    bounds, rounds = gather_stream(world, own)
    with ExitStack() as stack:
        file: IO[bytes] = io.BytesIO()
        for number, parts in enumerate(rounds):
            with together(world):
                try:
                    if folder is not None and number == 0 and bounds[-1] > ROUND_BYTES:
                        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                        stack.callback(_discard, file)
                    file.writelines(parts)
                    file.flush()
                except OSError as error:
                    raise write_error(folder or Path(), error) from None
        yield file, bounds


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing tries again to write what a full disk has refused.
        file.close()


@contextmanager
def assembled(world: Communicator, model: nn.Module, tensors: Tensors) -> Iterator[LazyTensors]:
    """The whole of `tensors` on rank 0, and nothing elsewhere. An error in the block is raised on all ranks.

    The other ranks send the rows that rank 0 asks for, until it leaves the block.
    """
    tables = _tables(world, model, tensors)

    def fetch(name: str, start: int, stop: int) -> Tensor:
        gather_json(world, [name, start, stop])
        return tables[name].gather(tensors[name], start, stop)

    with together(world):
        if world.rank:
            while request := gather_json(world, None)[0]:
                name, start, stop = request
                tables[name].gather(tensors[name], start, stop)
            yield {}
            return
        whole = {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}
        for name, table in tables.items():
            whole[name] = LazyTensor(table.shape, tensors[name].dtype, partial(fetch, name))
        try:
            yield whole
        finally:
            gather_json(world, None)


def distributed(world: Communicator, model: nn.Module, stored: LazyTensors) -> Tensors:
    """Rank 0's `stored` tensors on every rank; of a table, the rank's own rows."""
    with together(world):
        tables = _tables(world, model, stored)
        for name, table in tables.items():
            if stored[name].shape != table.shape:
                raise DataError(f"{name} was saved as {list(stored[name].shape)}, but is {list(table.shape)} here")
        content = encode({name: each.read(0, 0) if name in tables else each.load() for name, each in stored.items()})
    tensors = decode(broadcast_bytes(world, content))
    for name, table in sorted(_tables(world, model, tensors).items()):
        tensors[name] = table.scatter(stored.get(name), tensors[name].dtype)
    return tensors


class _Table:
    """Moves rows between the ranks that own them and rank 0."""

    def __init__(self, world: Communicator, parameter: ShardedParameter) -> None:
        self._world, self.shape = world, parameter.whole_shape
        self._origins, self._order = parameter.origins.cpu().sort()

    def gather(self, rows: Tensor, start: int, stop: int) -> Tensor:
        own, places, _ = self._locate(start, stop)
        arrived, _ = self._to_first(rows.detach()[own].cpu())
        return torch.empty_like(arrived).index_copy_(0, places, arrived)

    def scatter(self, stored: LazyTensor | None, dtype: torch.dtype) -> Tensor:
        rows = torch.empty(len(self._order), *self.shape[1:], dtype=dtype)
        for start, stop in row_spans(self.shape, dtype):
            with together(self._world):
                chunk = rows[:0] if stored is None else stored.read(start, stop)
            own, places, counts = self._locate(start, stop)
            rows[own], _ = exchange(self._world, chunk[places].split(counts), kind="control")
        return rows

    def _locate(self, start: int, stop: int) -> tuple[Tensor, Tensor, list[int]]:
        """This rank's rows in a chunk. Rank 0 also learns where in the chunk all ranks' are, and how many each has."""
        inside = slice(*torch.searchsorted(self._origins, torch.tensor([start, stop])).tolist())
        return self._order[inside], *self._to_first(self._origins[inside] - start)

    def _to_first(self, rows: Tensor) -> tuple[Tensor, list[int]]:
        return exchange(self._world, [rows, *[rows[:0]] * (self._world.size - 1)], kind="control")


def _tables(world: Communicator, model: nn.Module, tensors: Tensors | LazyTensors) -> dict[str, _Table]:
    tables: dict[str, _Table] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, ShardedParameter):
            # A scalar, such as Adam's count of steps, is the same on all ranks.
            names = [each for each in tensors if f"/{each}".endswith(f"/{name}") and tensors[each].shape]
            tables |= dict.fromkeys(names, _Table(world, parameter))
    return tables
