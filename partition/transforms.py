"""Feature transforms: fitted on one graph, saved as JSON, and applied unchanged to any other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dgcn.errors import DataError, UsageError
from dgcn.partition.ids import VertexIds
from dgcn.partition.moments import Moments
from dgcn.partition.raw import Context, FeatureBlocks, Features

Step = dict[str, Any]


def transformed(features: Features, ids: VertexIds, trains: np.ndarray, normalize: bool, context: Context) -> Features:
    """`trains` marks the vertices to fit on. The result's blocks raise DataError at a value that is not finite."""
    request = context.request
    if context.schema is not None:
        return _finite(_as_trained(features, context.schema["features"], ids, context), ids)
    done = {step["name"] for step in features.steps}
    _refuse_other_steps(features.steps, f"the features in {features.name} were stored", context)
    if request.impute and not done:
        fill = _moments(features, trains, context)[0] if request.impute == "mean" else np.zeros(features.width)
        features = _with_step(features, {"name": "impute", "values": _listed(fill)}, ids)
        context.note(f"missing features are {'the training mean' if request.impute == 'mean' else 'zero'}")
    if request.standardize and "standardize" not in done:
        mean, deviation = _moments(_finite(features, ids), trains, context)
        scale = np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, 1)
        features = _with_step(features, {"name": "standardize", "mean": _listed(mean), "scale": _listed(scale)}, ids)
        context.note("the features were standardised over the training vertices")
    if (normalize or request.divide_features) and "normalize" not in done:
        blocks = _finite(features, ids).blocks()
        least = 0.0 if request.divide_features else min(float(block.min()) for _, block in blocks if block.size)
        features = _with_step(features, {"name": "normalize", "minimum": least}, ids)
        context.note("each row of features was normalised")
    return _finite(features, ids)


def _as_trained(features: Features, trained: dict[str, Any], ids: VertexIds, context: Context) -> Features:
    request, fitted = context.request, {step["name"]: step for step in trained["steps"]}
    if request.standardize and "standardize" not in fitted:
        raise UsageError("the run was trained without --standardize; leave it out")
    if (request.normalize_features or request.divide_features) and "normalize" not in fitted:
        raise UsageError("the run was trained without --normalize-features or --divide-features; leave the flag out")
    _refuse_other_steps(trained["steps"], "the run was trained", context)
    steps = _remaining_steps(describe(features), trained, features.name)
    if request.impute and "impute" not in fitted and not features.steps:  # Only the new graph has gaps.
        fill = [0.0] * features.width
        if request.impute == "mean" and "standardize" in fitted:
            fill = fitted["standardize"]["mean"]
        elif request.impute == "mean":
            fill = _listed(_moments(features, np.ones(len(ids), bool), context)[0])
            context.note("missing features are this graph's mean, since the run saved none")
        steps = [{"name": "impute", "values": fill}, *steps]
    for step in steps:
        features = _with_step(features, step, ids)
    return features


def _refuse_other_steps(steps: list[Step], made: str, context: Context) -> None:
    """What has been fitted stays, so a flag that asks for something else cannot be met."""
    request, fitted = context.request, {step["name"]: step for step in steps}
    if "normalize" in fitted:
        shifted = fitted["normalize"]["minimum"] != 0
        if request.normalize_features is False or (request.divide_features and shifted):
            raise UsageError(f"{made} with --normalize-features; leave out the flag, or start from the original files")
    if request.impute and "impute" in fitted and not request.legacy:
        filled = "mean" if any(fitted["impute"]["values"]) else "zero"
        if request.impute != filled:
            raise UsageError(f"{made} with --impute {filled}; leave out the flag, or start from the original files")


def describe(features: Features) -> dict[str, Any]:
    """The features' part of a schema."""
    names = ["width", "columns", "encoding", "steps", "random_seed", *["random_by_id"] * features.random_by_id]
    return {name: getattr(features, name) for name in names}


def _remaining_steps(given: dict[str, Any], trained: dict[str, Any], name: str) -> list[Step]:
    """What turns these features into a trained run's, or DataError if nothing does."""
    if (given["random_seed"] is None) != (trained["random_seed"] is None):
        if given["random_seed"] is None:
            raise DataError(f"the run was trained on random features, so it cannot use those in {name}")
        raise DataError(
            f"the run was trained on {trained['width']:,} features, and this graph has none; give --features"
        )
    if given["width"] != trained["width"]:
        raise DataError(f"{name} has {given['width']:,} features, but the run was trained on {trained['width']:,}")
    if given["random_seed"] != trained["random_seed"]:
        raise DataError(
            f"{name} has other random features than the run, which had --data-seed {trained['random_seed']}"
        )
    if given.get("random_by_id") != trained.get("random_by_id"):
        raise DataError(f"{name} has another release's random features than the run; give the original files")
    if given["columns"] and trained["columns"]:
        for position, (column, wanted) in enumerate(zip(given["columns"], trained["columns"], strict=True)):
            if column != wanted:
                raise DataError(f"feature {position} of {name} is {column!r}, but the run was trained on {wanted!r}")
    if given["steps"] != trained["steps"][: len(given["steps"])]:
        raise DataError(f"the features in {name} were transformed otherwise than the run's; give the original files")
    return trained["steps"][len(given["steps"]) :]


def _listed(values: np.ndarray) -> list[float]:
    return values.astype(np.float32).tolist()


def _with_step(features: Features, step: Step, ids: VertexIds) -> Features:
    source = features if step["name"] == "impute" else _finite(features, ids)
    fitted = {key: np.array(value, np.float32) for key, value in step.items() if key != "name"}

    def blocks() -> FeatureBlocks:
        for vertices, block in source.blocks():
            if step["name"] == "impute":
                np.copyto(block, fitted["values"], where=np.isnan(block))
            elif step["name"] == "standardize":
                block -= fitted["mean"]
                block /= fitted["scale"]
            else:
                block -= fitted["minimum"]
                block /= np.maximum(block.sum(axis=1, keepdims=True), 1)
            yield vertices, block

    return replace(features, blocks=blocks, steps=[*features.steps, step])


def _finite(features: Features, ids: VertexIds) -> Features:
    def blocks() -> FeatureBlocks:
        for vertices, block in features.blocks():
            if not np.isfinite(block).all():
                row, column = np.argwhere(~np.isfinite(block))[0]
                what = repr(features.columns[column]) if features.columns else column
                missing = np.isnan(block[row, column])
                cause = "missing or NaN; fill it with --impute mean or zero" if missing else "infinite in float32"
                raise DataError(f"{features.name}: feature {what} of vertex {ids.spell(vertices[row])} is {cause}")
            yield vertices, block

    return replace(features, blocks=blocks)


def _moments(features: Features, trains: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation."""
    moments = Moments(features.width)
    with context.progress.bar("fitting features", len(trains), " rows") as advance:
        for vertices, block in features.blocks():
            moments.add(block[trains[vertices]])
            advance(len(vertices))
    return moments.mean, moments.deviation
