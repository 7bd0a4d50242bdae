"""A reducer's running totals."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Statistics:
    steps: int = 0
    gradients: int = 0
    gradient_bytes: int = 0
    """Of the tensors handed in for reduction."""
    compressed_bytes: int = 0
    """The part of `gradient_bytes` that went through a lossy compressor."""
    bytes_sent: int = 0
    """From this rank to others, with scales, masks, padding, lengths, second rounds and headers."""
    collectives: int = 0
    most_in_flight: int = 0
    slow_buckets: int = 0
