"""What a later run would compute again before its first epoch: a block's tiles, and the features' product.

A key is a digest of the very arrays that a result comes from, and of the library that computes it. So no change to a
graph, a grid or a setting can find a stale result.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO

import torch
from torch import Tensor
from xxhash import xxh3_128

from dgcn import __version__
from dgcn.comm import Communicator, bytes_of, gather_json, together
from dgcn.errors import DataError
from dgcn.kernels import Block, Kernel, Product
from dgcn.kernels.native_kernel import LayoutProduct, NativeKernel
from dgcn.partition import set_up_files
from dgcn.partition.spill import read_into

LEAST_ENTRIES = 1 << 22
"""Of a graph whose set-up is worth keeping."""

_LEAST_SECONDS = 0.05
_READ_RATE = 2e9
"""Bytes a second, for all ranks together. Many ranks compute faster than any one disk could serve them."""


class SetUpCache:
    """For one rank of a job on CPUs. `limit` is that of the cache's files."""

    def __init__(self, kernel: Kernel, world: Communicator, block: Block, limit: int) -> None:
        self._kernel, self._world, self._block, self._limit = kernel, world, block, limit

    def tile(self, sources: tuple[object, ...], make: Callable[[], tuple[Product, int]]) -> tuple[Product, int]:
        """What `make` gives: a part of the block that `sources` determine, and the number of its entries."""
        if not (self._limit and isinstance(kernel := self._kernel, NativeKernel)):
            return make()
        key = _digest(self._basis, *sources)
        with set_up_files.sound_file(key) as found:
            if found is not None:
                _fill(content := kernel.empty(1, found[1], torch.uint8), found[0])
                return (loaded := LayoutProduct.from_bytes(kernel.context, content)), loaded.num_entries
        start = time.perf_counter()
        product, entries = make()
        if isinstance(product, LayoutProduct) and self._repays(product.num_bytes, time.perf_counter() - start):
            self._keep(key, product.to_bytes())
        return product, entries

    def constant(self, sources: tuple[object, ...], room: Callable[[], Tensor], make: Callable[[], Tensor]) -> Tensor:
        """This rank's rows of a product over all ranks' `sources`: read into `room`, or else made. Collective."""
        world = self._world
        key = _digest(gather_json(world, _digest(self._basis, *sources) if self._limit else None), world.rank)
        with set_up_files.sound_file(key) as found:
            if all(gather_json(world, found is not None)) and found is not None:
                with together(world):
                    return _fill(room(), found[0])
        start = time.perf_counter()
        product = make()
        repays = self._limit and self._repays(product.nbytes, time.perf_counter() - start)
        if all(gather_json(world, bool(repays))):
            self._keep(key, product)
        return product

    @cached_property
    def _basis(self) -> str:
        kernel, block = self._kernel, self._block
        library = Path(kernel.context.library._name).read_bytes() if isinstance(kernel, NativeKernel) else b""
        code = __version__, torch.__version__, kernel.description, xxh3_128(library).hexdigest()
        return _digest(*code, block.offsets, block.columns, block.values, block.num_columns)

    def _repays(self, size: int, seconds: float) -> bool:
        return seconds > max(_LEAST_SECONDS, size * self._world.size / _READ_RATE)

    def _keep(self, key: str, content: Tensor) -> None:
        set_up_files.keep(key, bytes_of(content.contiguous()).numpy(), self._limit, self._world.size)


def _fill(out: Tensor, file: IO[bytes]) -> Tensor:
    try:
        read_into(file, bytes_of(out).numpy())
    except (OSError, EOFError) as error:  # It was whole a moment ago, and `out` may have held the features.
        raise DataError(f"cannot read {file.name} ({error}); start again") from None
    return out


def _digest(*values: object) -> str:
    digest = xxh3_128()
    for value in values:
        digest.update(repr((value.dtype, value.shape) if isinstance(value, Tensor) else value).encode() + b"\0")
        if isinstance(value, Tensor):
            digest.update(bytes_of(value.contiguous()).numpy().data)
    return digest.hexdigest()
