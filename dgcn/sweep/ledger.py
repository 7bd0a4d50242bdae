"""sweep.json: what the trials share, how each has ended, and the best."""

from __future__ import annotations

import json
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

from dgcn._util.files import json_file, read_json, write_atomically
from dgcn._util.flags import Tag, declared, spelled
from dgcn._util.metric_names import LOWER_IS_BETTER
from dgcn._util.outputs import require_writable
from dgcn.config.settings import training_flags
from dgcn.errors import UsageError
from dgcn.launch import LaunchOptions
from dgcn.runs.record import RECORD, require_known_format
from dgcn.sweep.options import Sweep
from dgcn.sweep.trials import Trial

_FILE, _FORMAT = "sweep.json", 1
_REPEATS = ("seed", "split", "data_seed")
"""Choosing among these would be choosing luck, so scores are averaged over them."""
_PROBLEM = (*training_flags(Tag.PATH), "metric", "task", "label_column", "split_column", "split_fractions")
"""Scores cannot be compared across these, so each choice of them has its own best."""


class Ledger:
    """The jobs of a sweep run one after another, and each one's rank 0 adds its trials."""

    def __init__(self, sweep: Sweep) -> None:
        self.path = sweep.folder / _FILE
        self.content: dict[str, Any] = read_json(self.path) if self.path.exists() else {}

    def begin(self, sweep: Sweep, first: Trial) -> None:
        """Refuses to mix trials of other settings with those that the folder holds."""
        free = training_flags(Tag.FREE | Tag.ONE_OFF | Tag.SAME_GRAPH) | declared(LaunchOptions)
        left_out = {*free, *sweep.varied, "epochs", "checkpoint_every", "tensorboard"}
        flags = first.config.reproducible_flags() | {
            name: value for name, value in sweep.shared.items() if name not in first.config.settings
        }
        shared = json.loads(json.dumps({name: value for name, value in flags.items() if name not in left_out}))
        if (sweep.folder / RECORD).exists():
            raise UsageError(f"{sweep.folder} is a run's folder; choose another --out")
        if self.path.exists():
            if not isinstance(earlier := self.content.get("shared"), dict):
                raise UsageError(f"{self.path} is not dgcn's; choose another --out")
            require_known_format(self.path, self.content.get("format_version"), _FORMAT)
            changes = [
                f"{spelled(name)} was {earlier[name]} and is now {value}"
                for name, value in shared.items()
                if earlier.get(name, value) != value
            ]
            if changes and any(sweep.folder.glob(f"*/{RECORD}")):
                raise UsageError(f"{sweep.folder} holds another sweep: {'; '.join(changes)}; choose another --out")
        require_writable(self.path)
        self.content = {"format_version": _FORMAT, "shared": shared, "varied": sweep.varied, "trials": {}}
        self.save()

    def note(self, trial: Trial, summary: Mapping[str, Any] | None = None, error: str | None = None) -> None:
        entry: dict[str, Any] = {
            "settings": trial.varied,
            "status": "finished" if summary else "failed" if error else "unfinished",
        }
        if summary:
            metric = summary["metric"]
            entry |= {"metric": metric, "epoch_seconds": summary["epoch_seconds"]}
            entry |= {split: summary.get(f"{split}_{metric}") for split in ("val", "test")}
        self.content["trials"][trial.name] = entry | ({"error": error} if error else {})

    def save(self) -> None:
        write_atomically(self.path, json_file(self.content))

    def conclude(self) -> None:
        groups: dict[str, dict[str, Any]] = {}
        for name, trial in self.content["trials"].items():
            settings = {key: value for key, value in trial["settings"].items() if key not in _REPEATS}
            groups.setdefault(json.dumps(settings), {"settings": settings, "runs": []})["runs"].append(name)
        best: dict[str, dict[str, Any]] = {}
        for group in groups.values():
            trials = [self.content["trials"][name] for name in group["runs"]]
            group["metric"] = trials[0].get("metric")
            for figure in ("val", "test", "epoch_seconds"):
                group[figure] = _mean_and_deviation([trial.get(figure) for trial in trials])
            problem = json.dumps([group["settings"].get(name) for name in _PROBLEM])
            if group["val"] and (problem not in best or _merit(group) > _merit(best[problem])):
                best[problem] = group
        self.content |= {"groups": list(groups.values()), "best": list(best.values())}
        self.save()


def _mean_and_deviation(values: list[Any]) -> dict[str, float | None] | None:
    """None unless all are there: the mean of those that came through would flatter the group."""
    return None if None in values else {"mean": fmean(values), "deviation": stdev(values) if values[1:] else None}


def _merit(group: Mapping[str, Any]) -> float:
    return group["val"]["mean"] * (-1 if group["metric"] in LOWER_IS_BETTER else 1)
