"""The runs of a sweep, in an order in which each can take over most of the last one's work."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dgcn._util.flags import Tag, declared
from dgcn.config.run import ProductOptions
from dgcn.config.settings import training_flags
from dgcn.errors import UsageError
from dgcn.launch import LaunchOptions
from dgcn.partition.request import GraphRequest
from dgcn.report.names import file_names, shown_setting
from dgcn.sweep.options import ALL_SPLITS, MOST_TRIALS, Sweep
from dgcn.train.config import TrainConfig, make_config

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Trial:
    name: str
    """Of its folder."""
    varied: dict[str, Any]
    config: TrainConfig


def jobs_of(sweep: Sweep) -> list[dict[str, Any]]:
    """Each choice among the varied flags that describe a job's processes."""
    if (count := math.prod(map(len, sweep.varied.values()))) > MOST_TRIALS:
        raise UsageError(f"that is {count:,} trials, and a sweep takes at most {MOST_TRIALS:,}")
    jobs = _combinations({name: values for name, values in sweep.varied.items() if name in declared(LaunchOptions)})
    return list({json.dumps(job): job for job in jobs}.values())


def trials_of(sweep: Sweep, job: Mapping[str, Any], count_splits: Callable[[GraphRequest], int]) -> list[Trial]:
    """Settings that cannot work together are refused here, before any trial has run."""
    slow = [*declared(GraphRequest), *declared(ProductOptions), "model", "split", "layers"]
    order = sorted(sweep.varied.keys() - job.keys(), key=[*slow, *sweep.varied].index)
    graph_axes = {name: sweep.varied[name] for name in order if name in declared(GraphRequest)}
    others = {name: sweep.varied[name] for name in order if name not in graph_axes}
    trials: dict[str, Trial] = {}
    for graph in _combinations(graph_axes):
        splits = {}
        if others.get("split") == [ALL_SPLITS]:
            first = {name: values[0] for name, values in others.items()} | {"split": 0}
            splits = {"split": list(range(max(1, count_splits(_trial(sweep, {**job, **graph, **first}).config.data))))}
        for choice in _combinations(others | splits):
            trial = _trial(sweep, {**job, **graph, **choice})
            trials.setdefault(trial.name, trial)
    return list(trials.values())


def label(varied: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={shown_setting(name, value)}" for name, value in varied.items())


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _trial(sweep: Sweep, choice: Mapping[str, Any]) -> Trial:
    settings = {**sweep.shared, **choice}
    for name in list(settings):  # A flag of some models goes to those alone, so that others can stand beside them.
        takers = [model for model in sweep.varied.get("model", ()) if _takes(model, name)]
        if takers and settings["model"] not in takers:
            del settings[name]
    varied = {name: settings[name] for name in training_flags() if name in choice and name in settings}
    name = _folder_name(varied)
    if sweep.launcher is not None and sweep.job is not None:
        del settings["nproc"]
    try:
        config = make_config(TrainConfig(settings | {"out": str(sweep.folder / name), "quiet": True}))
    except UsageError as error:
        raise UsageError(f"{label(varied)}: {error}") from None
    return Trial(name, varied, replace(config, settings={**config.settings, "resume": True}))


def _takes(model: str, name: str) -> bool:
    models = training_flags()[name].models if name in training_flags() else ()
    return model in models if models else (model, name) != ("mlp", "edge_dropout")


def _folder_name(varied: Mapping[str, Any]) -> str:
    """Readable where the values allow it, and different for different values, also where case does not count."""
    exact = "_".join(f"{name}-{json.dumps(value).strip(chr(34))}" for name, value in varied.items())
    if len(exact) <= _LONGEST_NAME and re.fullmatch(r"[a-z0-9_.+-]+", exact):
        return exact
    paths = training_flags(Tag.PATH)
    shown = (
        f"{name}-{file_names(value) if name in paths else shown_setting(name, value)}" for name, value in varied.items()
    )
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", "_".join(shown))
    return f"{readable[: _LONGEST_NAME - 9]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
