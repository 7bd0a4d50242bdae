"""The run that the flags describe, as the cost model takes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dgcn._util.arguments import options_from
from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.cost.trace import trace_model
from dgcn.cost.workload import Trace, Workload
from dgcn.errors import UsageError
from dgcn.runs.models import keeps_features, make_model, rehearses_narrowly

_STAND_IN_WIDTHS = (11, 13, 17)
"""No sum, multiple or half of these is another of them."""


def workload_of(flags: Mapping[str, Any], features: int, classes: int, *, training: bool = True) -> Workload:
    """Traces the model that the flags describe. A flag that is missing has its default. No `classes` means links.

    The real weights may not even fit in memory, so a narrow model stands in, whose widths are in the same order: that
    decides on which side a layer aggregates. Only a model with further widths, such as those of heads, is traced at
    full size.
    """
    options = options_from(ModelOptions, flags)
    if options.is_users:
        raise UsageError("the costs of a model of your own cannot be predicted")
    inputs = features * (options.model != "lightgcn") + options.embedding_dim

    def trace(inputs: int, hidden: int, outputs: int, real_width: Callable[[int], int]) -> Trace:
        """Without a decoder, which no vertex's row passes through."""
        if options.model == "lightgcn":
            model = make_model(replace(options, embedding_dim=inputs), 0, outputs, seed=0)
        else:
            model = make_model(replace(options, hidden=hidden, embedding_dim=0), inputs, outputs, seed=0)
        model.decoder = None
        keeps, learns = keeps_features(options) or not training, bool(options.embedding_dim)
        return trace_model(
            model, inputs, keep_features=keeps, prunes=bool(classes), learns_inputs=learns, real_width=real_width
        )

    narrow = {0: 0} | dict(zip(sorted({inputs, options.hidden, classes} - {0}), _STAND_IN_WIDTHS, strict=False))
    real = {1: 1, 2: 2} | {stand_in: width for width, stand_in in narrow.items()}
    traced = None
    if options.model not in ATTENTION:
        with suppress(UsageError):
            traced = trace(narrow[inputs], narrow[options.hidden], narrow[classes], real.__getitem__)
    traced = traced or trace(inputs, options.hidden, classes, int)

    if training and rehearses_narrowly(options, classes, flags.get("device", "cpu")):
        with suppress(UsageError):
            twin = trace(
                1 if inputs == 1 else narrow[inputs], 1, 1 if classes == 1 else narrow[classes], real.__getitem__
            )
            traced = replace(traced, rehearsal=twin.step)

    width = 0 if classes else inputs if options.model == "lightgcn" else options.hidden
    hidden = options.hidden * (options.decoder == "mlp")
    parameters = traced.parameters + ((width + 1) * hidden + hidden + 1 if hidden else 0)  # with the decoder's
    traced = replace(
        traced,
        parameters=parameters,
        embedding_width=options.embedding_dim,
        pair_width=width * training,
        decoder_width=hidden,
    )
    if not training:  # one pass over the whole graph
        traced = replace(traced, step=[each for each in traced.evaluation if each.reach is None], evaluation=[])
    return options_from(Workload, {**flags, "trace": traced})
