"""The counter-based generator behind dropout and stochastic rounding. kernels/noise.h gives the same bits.

A 64-bit mix of the key and the row's id seeds a 32-bit mix of the feature's number. Products wrap around.
"""

from __future__ import annotations

from hashlib import blake2b

import torch
from torch import Tensor

from dgcn.errors import UsageError

NOISE_BITS = 24
_LONGEST_TABLE = 4096
"""A script that has run for long without naming an epoch must not pay for all its keys again."""
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class KeyStream:
    """A sequence of keys that depends on (seed, purpose, epoch) and nothing else, so a run can resume anywhere.

    `seek` is the host's part of a step: it writes the epoch's keys into a table on the device. Once the table is long
    enough, `draw` reads nothing else, so a captured step finds new keys in each replay.

    Without a seed it takes torch's, and starts again whenever a script sets another.
    """

    def __init__(self, seed: int | None, purpose: str, device: torch.device) -> None:
        self._follows_torch, self._purpose = seed is None, purpose
        self._seed = torch.initial_seed() if seed is None else seed
        self._table = torch.empty(0, dtype=torch.int64, device=device)
        self._table_epoch = 0
        self.position = (0, 0)
        """The epoch, and the number of keys drawn in it."""

    def seek(self, epoch: int) -> None:
        self._seed = torch.initial_seed() if self._follows_torch else self._seed
        count = max(len(self._table), min(self.position[1], _LONGEST_TABLE))
        with torch.inference_mode(False):
            if count > len(self._table):
                self._table = self._table.new_empty(count)
            self._table.copy_(self._table.new_tensor([self._key(epoch, index) for index in range(count)]))
        self._table_epoch, self.position = epoch, (epoch, 0)

    def reseed(self, seed: int) -> None:
        self._seed, self._follows_torch = seed, False
        self.seek(0)

    def draw(self) -> Tensor:
        if self._follows_torch and self._seed != torch.initial_seed():
            self.seek(self.position[0])
        epoch, index = self.position
        self.position = (epoch, index + 1)
        if epoch == self._table_epoch and index < len(self._table):
            return self._table[index].clone()  # backward may need it after the next `seek`
        return self._table.new_tensor(self._key(epoch, index))

    def _key(self, epoch: int, index: int) -> int:
        name = f"{self._seed}/{self._purpose}/{epoch}/{index}"
        return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), "little") >> 1


def mix_key(key: int) -> int:
    """Spreads a key over 64 bits (SplitMix64's finaliser), so that consecutive keys are unrelated."""
    word = (key + _GOLDEN) % 2**64
    for shift, factor in _ROUNDS:
        word = (word ^ word >> shift) * factor % 2**64
    return word


def dropout_terms(rate: float) -> tuple[int, float]:
    """The noise below which an element is dropped, and the factor for survivors."""
    if not 0 <= rate <= 1:
        raise UsageError(f"a dropout rate lies between 0 and 1, not {rate}")
    return round(rate * 2**NOISE_BITS), 1 / (1 - rate) if rate < 1 else 0.0


def counter_noise(key: Tensor | int, ids: Tensor, first_feature: int, width: int) -> Tensor:
    """int32 [len(ids), width], uniform in [0, 2^24): a function of (key, id, feature) alone."""
    seed = _seeds(key, ids)
    return _scramble(seed.to(torch.int32), first_feature, width, (seed >> 32).to(torch.int32)[:, None])


def vertex_words(key: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Two unrelated int32 for each id."""
    seed = _seeds(key, ids)
    return seed.to(torch.int32), (seed >> 32).to(torch.int32)


def uniform_below(key: Tensor, ids: Tensor, first: int, second: int) -> tuple[Tensor, Tensor]:
    """Two unrelated int64 for each id, uniform below `first` and below `second`, which are under 2^31."""
    seed = _seeds(key, ids)
    return _shift_right(seed, 32).mul_(first) >> 32, (seed & 0xFFFFFFFF).mul_(second) >> 32


def edge_noise(words: Tensor, heads: int) -> Tensor:
    """int32 [edges, heads], uniform in [0, 2^24), from the sum of a word for each end. A sum of 0 gives 0 in head 0."""
    return _scramble(words, 0, heads, 0)


def _seeds(key: Tensor | int, ids: Tensor) -> Tensor:
    return _mix(ids * _signed(_GOLDEN, 64) + _mix(torch.as_tensor(key, device=ids.device) + _signed(_GOLDEN, 64)))


def _scramble(seeds: Tensor, first_feature: int, width: int, salt: Tensor | int) -> Tensor:
    features = torch.arange(first_feature, first_feature + width, device=seeds.device)
    word = seeds[:, None] + (features * 0x9E3779B9).to(torch.int32)
    word ^= _shift_right(word, 16)
    word *= 0x21F0AAAD
    word ^= _shift_right(word, 15)
    word ^= salt
    word *= 0x735A2D97
    return _shift_right(word, 32 - NOISE_BITS)


def _mix(words: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        words = (words ^ _shift_right(words, shift)) * _signed(factor, 64)
    return words


def _signed(value: int, bits: int) -> int:
    return value - 2**bits if value >= 2 ** (bits - 1) else value


def _shift_right(words: Tensor, shift: int) -> Tensor:
    """A logical shift; torch's own keeps the sign."""
    return (words >> shift).bitwise_and_(2 ** (8 * words.element_size() - shift) - 1)
