"""All the settings of a training run, by name."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from dgcn._util.flags import Flag, Tag, declared
from dgcn.config.model import ModelOptions
from dgcn.config.run import LoopOptions, OutputOptions, ProductOptions
from dgcn.config.updates import UpdateOptions
from dgcn.errors import UsageError
from dgcn.launch.options import LaunchOptions
from dgcn.partition.request import GraphRequest

PARTS = (GraphRequest, ModelOptions, UpdateOptions, LoopOptions, ProductOptions, OutputOptions, LaunchOptions)


def training_flags(tagged: Tag | None = None) -> dict[str, Flag]:
    """All of them, or those with any of the tags in `tagged`."""
    return declared(*PARTS, tagged=tagged)


def checked_settings(given: Mapping[str, Any], flags: Mapping[str, Flag] | None = None) -> dict[str, Any]:
    """Settings from a file or from Python keywords, each converted and checked as if it had been typed.

    Args:
        given: values under names such as `weight_decay` or `--weight-decay`. None stands for the default.
        flags: by default those of training.

    Returns:
        The values under their fields' names. `TrainConfig.checked` checks how they go together.
    """
    flags, settings = flags or training_flags(), {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in flags:
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, flags, 1))
            raise UsageError(f"there is no setting {key!r}{hint}")
        if name in settings:
            raise UsageError(f"{name!r} is set twice")
        settings[name] = flags[name].checked(value, key)
    return settings
