"""What a run's folder says about how it was made, in today's terms whichever format it has."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dgcn.config.file import read_settings
from dgcn.runs.record import CONFIG, MODEL, SUMMARY, RunRecord, read_versioned

SINCE_FORMAT_2 = ("legacy", "rescale", "positive_class")
"""The settings that a run of format 1 is given, so that it behaves as it did."""


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: RunRecord
    flags: dict[str, Any]
    """Empty if the run's first job ended before it wrote them."""

    @classmethod
    def read(cls, path: Path) -> StoredRun:
        record = RunRecord.read(path)
        flags = read_settings(path / CONFIG) if (path / CONFIG).exists() else {}
        if "legacy" not in flags and (flags or "reducer_options" not in record.identity):
            flags = {name: record.identity.get(name) for name in SINCE_FORMAT_2} | {"legacy": True} | flags
        return cls(path, record, flags)

    def as_json(self) -> list[Any]:
        return [str(self.path), asdict(self.record), self.flags]

    @classmethod
    def from_json(cls, parts: list[Any]) -> StoredRun:
        return cls(Path(parts[0]), RunRecord(**parts[1]), parts[2])


def read_summary(run: Path) -> dict[str, Any]:
    """Empty unless the run has finished."""
    return read_versioned(run / SUMMARY) if (run / SUMMARY).exists() and (run / MODEL).exists() else {}
