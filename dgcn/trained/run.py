"""A trained run on every rank."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dgcn._util.arguments import options_from
from dgcn._util.named_code import NamedClass, refuse_unnamed
from dgcn.comm import Communicator, gather_json, require_same, together
from dgcn.config.model import ModelOptions
from dgcn.errors import DataError, UsageError
from dgcn.runs.models import make_model
from dgcn.runs.record import CONFIG
from dgcn.runs.stored import StoredRun, read_summary
from dgcn.runs.users_model import UsersClass, UsersModel
from dgcn.runs.weights import Weights, require_fit


class TrainedRun:
    """Building one is collective. Only rank 0 needs to see the folder, and only it has the `weights`.

    Args:
        model: for a run of the user's own model, its class as `--model` names it, or an object of it.
    """

    def __init__(
        self, world: Communicator, path: Path, model: str | nn.Module | None, warn: Callable[[str], None]
    ) -> None:
        with together(world):
            found = _read(path) if world.rank == 0 else None
        stored, self.summary = gather_json(world, found)[0]
        self.stored, self.path = StoredRun.from_json(stored), path
        self.record, self.facts = self.stored.record, self.stored.record.facts
        self.settings = settings = options_from(ModelOptions, self.stored.flags)
        self.named: NamedClass | None = None
        with together(world):
            self.users = users = self._users_model(model)
            self.weights = weights = Weights.read(path, warn) if world.rank == 0 else None
            if weights is not None and not settings.embedding_dim:  # before the graph, which may take long to store
                sizes = self.facts["num_features"], self.facts["num_classes"]
                require_fit(weights, users.module if users else make_model(settings, *sizes, seed=0))
        if users is not None:
            require_same(world, "models", users.digests)
            if change := users.change_since(self.record.code):
                warn(change)

    @property
    def class_names(self) -> list[str] | list[int]:
        """Numbers, if that loses nothing."""
        names = self.record.schema["class_names"]
        are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
        return list(map(int, names)) if are_numbers else names

    @property
    def has_two_classes(self) -> bool:
        return (self.facts["task"], self.facts["num_classes"]) == ("multiclass", 2)

    @property
    def positive_class(self) -> int:
        """Of a finished run with two classes. Format 1 took the second."""
        names = self.record.schema["class_names"]
        return names.index(name) if (name := self.summary.get("positive_class")) in names else 1

    def threshold(self, asked: str) -> float:
        """What `--threshold` stands for."""
        if not self.has_two_classes:
            raise UsageError(f"--threshold is for a run with two classes, and {self.path} is none")
        self.require_finished()
        value = self.summary.get("threshold") if asked == "validation" else float(asked)
        if not isinstance(value, int | float):
            cause = "it was not evaluated on both classes, or is of an earlier release"
            raise UsageError(f"{self.path} has chosen no threshold: {cause}; give --threshold a probability")
        return value

    def require_finished(self) -> None:
        if not self.summary:
            raise UsageError(f"{self.path} has not finished; continue it with dgcn train --resume --out {self.path}")

    def _users_model(self, model: str | nn.Module | None) -> UsersModel | None:
        settings = self.settings
        if not settings.is_users:
            if model is not None:
                raise UsageError(f"{self.path} is a {settings.model} model of dgcn's own; leave out --model")
            return None
        trained = settings.users_class
        name = trained.name if trained else settings.model.removesuffix("()")
        if model is None:
            refuse_unnamed(self.path, "--model", settings.model)
            raise UsageError(
                f"{self.path} has trained an object of yours; name its class, as in --model FILE.py:{name}"
            )
        named = NamedClass.parse(model) if isinstance(model, str) else None
        if (named.name if named else type(model).__name__) != name:
            raise UsageError(f"{self.path} has trained a {name}; name that class, as in --model FILE.py:{name}")
        if named is None:
            assert isinstance(model, nn.Module)
            return UsersModel.of(model, settings, self.facts, seed=0)
        if trained is not None and named.options not in ("", trained.options):
            raise UsageError(f"{self.path} was trained with the options {trained.options!r}; leave out the others")
        self.named = replace(named, options=trained.options) if trained else named
        return UsersModel.of(UsersClass(self.named, takes_flags=trained is not None), settings, self.facts, seed=0)


def _read(path: Path) -> list[Any]:
    stored = StoredRun.read(path).as_json()
    if not (path / CONFIG).exists():
        raise DataError(f"{path} is damaged: it has no {CONFIG}")
    return [stored, read_summary(path)]
