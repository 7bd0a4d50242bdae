"""The names of a run's files, and the record of what it was trained on."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgcn._util.arguments import options_from
from dgcn._util.files import read_json
from dgcn.errors import DataError, UsageError

FORMAT_VERSION = 2

CONFIG = "config.json"
RECORD = "run.json"
SEEN = "seen.safetensors"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"

_KINDS = {"identity": dict, "facts": dict, "schema": dict, "store": str, "world_size": int}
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
    scaling: dict[str, list[float]] = field(default_factory=dict)
    code: dict[str, str] | None = None
    """The digests of a model of the user's."""
    feature_statistics: dict[str, Any] | None = None

    @classmethod
    def read(cls, run: Path) -> RunRecord:
        path = run / RECORD
        if not path.exists():
            raise DataError(f"{run} is not a run folder: {f'it has no {RECORD}' if run.exists() else 'it is missing'}")
        record = read_versioned(path)
        for name, kind in _KINDS.items():
            if not isinstance(record.get(name), kind):
                raise DataError(f"{path} is damaged: it has no {name}")
        for part, names in _NEEDED.items():
            for name in (name for name in names if name not in record[part]):
                raise DataError(f"{path} is damaged: it has no {name} among its {part}")
        if record.get("format_version", 1) == 1:
            names = record["schema"]["class_names"]
            binary = record["facts"]["task"] == "multiclass" and len(names) == 2
            record["identity"] |= {"rescale": False, "scaling": None, "positive_class": names[1] if binary else None}
        elif not isinstance(record.get("scaling"), dict) or record["identity"].get("scaling") != scaling_digest(
            record["scaling"]
        ):
            raise DataError(f"{path} is damaged: its scaling is not the one that was recorded")
        if not isinstance(record.get("code") or {}, dict) or not _are_statistics(record):
            raise DataError(f"{path} is damaged: its code or feature_statistics are not as they were recorded")
        return options_from(cls, record)


def _are_statistics(record: Mapping[str, Any]) -> bool:
    match record.get("feature_statistics"):
        case {"count": int(count), "mean": list(mean), "deviation": list(deviation), "spread": list(spread)}:
            widths = {len(mean), len(deviation), len(spread), record["facts"]["num_features"]}
            return count > 0 and len(widths) == 1 and set(map(type, mean + deviation + spread)) <= {int, float}
    return record.get("feature_statistics") is None


def scaling_digest(scaling: Mapping[str, list[float]]) -> str | None:
    return hashlib.sha256(json.dumps(scaling, sort_keys=True).encode()).hexdigest()[:16] if scaling else None


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    require_known_format(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return content


def require_known_format(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise DataError(f"{path} is damaged: its format_version is {version!r}")
    if version > newest:
        raise UsageError(f"{path} has format {version}, and this dgcn reads up to {newest}; upgrade dgcn")
