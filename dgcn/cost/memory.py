"""Peak resident memory by rank."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dgcn.cost.survey import Exchange, Survey
from dgcn.cost.workload import Aggregation, Step, count_parameters
from dgcn.layout import Layout

RUNTIME_BYTES = 250 << 20
"""Python, torch and the transport."""


def peak_memory(
    survey: Survey,
    layout: Layout,
    steps: list[Step],
    exchange: Callable[[int | None], Exchange],
    vertices: Callable[[int | None], np.ndarray],
) -> np.ndarray:
    sizes = survey.sizes
    held = RUNTIME_BYTES + 16 * count_parameters(steps) + 4.0 * vertices(None) * sizes.features
    held = held + 10 * exchange(None).entries
    for step in steps:
        held += (
            4.0 * vertices(survey.pruned(step.reach)) * (step.width if isinstance(step, Aggregation) else step.outputs)
        )
    return held
