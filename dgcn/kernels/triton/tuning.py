"""Block sizes and thresholds. `python -m scripts.bench.gpu_kernels` times the alternatives on a device."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The defaults follow from arithmetic and from the compiled code, and need at most 99 KiB of shared memory."""

    elements: int = 1024
    """What a program of four warps takes at a time, in all work on single rows."""

    gather_warps: int = 2
    gather_bytes: int = 256
    """Of each operand row in one pass over the entries. Less keeps more of a community in the L2 cache."""
    gather_unroll: int = 8
    """Loads in flight in each thread."""
    longest_row: int = 256
    """A row with more entries is summed in pieces, so that no program runs long after the others."""

    tile_rows: int = 128
    tile_columns: int = 64
    tile_stages: int = 5
    """Of the software pipeline. A tile's column is loaded before its operand rows, so each load gets half."""
    tile_density: float = 1 / 64
    """From which a tile of ones goes to the tensor cores."""
    weighted_tile_density: float = 1 / 8
    """The same for a tile with values, which takes three times the work and sixteen times the memory."""
    tiled_share: float = 0.3
    """Of a block's entries. With fewer in tiles, the operand is not worth splitting for them."""
    longest_stripe: int = 128
    """Tiles summed by one program. It also bounds the error of the tensor cores, which truncate as they add."""

    neighbour_elements: int = 1024
    """What a program of four warps gathers at a time for attention or a maximum: rows times entries times lanes."""
    neighbour_entries: int = 32
    """The most of one row among those."""

    linear_block: tuple[int, int, int] = (128, 64, 32)
    """Rows, outputs and inputs."""
    gradient_block: tuple[int, int, int] = (128, 64, 32)
    """Outputs, inputs and rows."""
    dense_stages: int = 3
    gradient_programs: int = 528
    """Four for each multiprocessor of an H100. Fixed, so that the order of the sums is the same on every device."""


INTERPRETER_TUNING = Tuning(
    elements=1 << 14,
    gather_warps=64,
    gather_bytes=1024,
    gather_unroll=2,
    longest_row=16,
    neighbour_elements=1 << 19,
    neighbour_entries=128,
    linear_block=(256, 128, 128),
    gradient_block=(256, 256, 256),
    gradient_programs=8,
)
"""The interpreter's time goes by programs and loop turns, whatever their size."""
