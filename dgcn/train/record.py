"""The names of a run's files, and the record of what it was trained on."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from dgcn.errors import DataError, UsageError
from dgcn.files import read_json

FORMAT_VERSION = 1

CONFIG = "config.json"
RECORD = "run.json"
SEEN = "seen.safetensors"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"

_NEEDED = {"facts": ("num_features", "num_classes", "task", "fingerprint"), "schema": ("features", "class_names")}


@dataclass(frozen=True)
class RunRecord:
    """What a run was trained on, which resuming and predicting hold others to."""

    identity: dict[str, Any]
    """What a resumed run must share."""
    facts: dict[str, Any]
    schema: dict[str, Any]
    store: str
    world_size: int

    @classmethod
    def read(cls, run: Path) -> RunRecord:
        path = run / RECORD
        if not path.exists():
            raise DataError(f"{run} is not a run folder: {f'it has no {RECORD}' if run.exists() else 'it is missing'}")
        record = read_versioned(path)
        for field, kind in zip(fields(cls), (dict, dict, dict, str, int), strict=True):
            if not isinstance(record.get(field.name), kind):
                raise DataError(f"{path} is damaged: it has no {field.name}")
        for part, names in _NEEDED.items():
            for name in (name for name in names if name not in record[part]):
                raise DataError(f"{path} is damaged: it has no {name} among its {part}")
        return cls(**{field.name: record[field.name] for field in fields(cls)})


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    require_known_format(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return content


def require_known_format(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise DataError(f"{path} is damaged: its format_version is {version!r}")
    if version > newest:
        raise UsageError(f"{path} has format {version}, and this dgcn reads up to {newest}; upgrade dgcn")
