"""Keys for counter-based random numbers."""

from __future__ import annotations

from hashlib import blake2b


class KeyStream:
    """A sequence of keys that depends on (seed, purpose, epoch) and nothing else, so a run can resume anywhere."""

    def __init__(self, seed: int, purpose: str) -> None:
        self._name = f"{seed}/{purpose}"
        self.position = (0, 0)
        """The epoch, and the number of keys drawn in it."""

    def seek(self, epoch: int) -> None:
        self.position = (epoch, 0)

    def draw(self) -> int:
        epoch, drawn = self.position
        self.position = (epoch, drawn + 1)
        return int.from_bytes(blake2b(f"{self._name}/{epoch}/{drawn}".encode(), digest_size=8).digest(), "little") >> 1
