"""`python score.py`."""

from __future__ import annotations

import argparse
import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .files import EdgeFile, Reading, Vertices, numbered, read_features
from .model import Scorer, load

SAMPLE, EXPECTED = "sample", "expected.json"
_ENDS = ("source", "target")
_TOLERANCE = 1e-4
"""Of the largest output, which leaves room for another processor's rounding."""
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*(\s*[=+\-@]|[\t\r\n])")


def main(folder: Path, argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    if not (given.check or (given.edges and given.out)):
        parser.error("give --edges and --out, or --check")
    try:
        check(folder)
        if given.check:
            print("the sample gives the outputs that dgcn gave")
        if given.out:
            _score(load(folder), given)  # A model may have kept something of the sample.
    except (ValueError, LookupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def check(folder: Path) -> None:
    """Raises ValueError unless the sample's files give what dgcn made of them."""
    sample = json.loads((folder / SAMPLE / EXPECTED).read_bytes())
    edges, features = (name and folder / SAMPLE / name for name in sample["files"])
    vertices, outputs = outputs_for(load(folder), edges, features, Reading(**sample["reading"]), partial=True)
    rows = [vertices.rows_by_id(side) for side in (0, 1)]
    found, expected = outputs[[rows[side][name] for side, name in sample["vertices"]]], torch.tensor(sample["outputs"])
    if not (gap := float((found - expected).abs().max())) <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise ValueError(f"the sample's outputs are up to {gap:.3g} from those that dgcn gave, so nothing is scored")


def outputs_for(
    scorer: Scorer, edges: Path, features: Path | None, reading: Reading, *, partial: bool = False
) -> tuple[Vertices, Tensor]:
    """With `partial`, a model that has a row for each vertex takes the features of only some."""
    about, x = scorer.about, None
    listed = EdgeFile(edges, about, reading, with_weights=True)
    vertices = Vertices(scorer.ids or [], about["num_sources"])
    if about["reads_features"] and scorer.random_features is None:
        if features is None and edges.suffix != ".npz":
            raise ValueError("the model needs --features")
        ids, x = read_features(features or edges, about, reading)
        given = numbered(len(x), listed.mentioned(), reading.id_base) if ids is None else Vertices(ids)
        if scorer.ids is None:
            vertices = given
        else:
            rows = vertices.rows_by_id(0)
            if not (rows.keys() >= set(given.ids) and (partial or len(given.ids) == len(rows))):
                raise ValueError("the model has learned a vector for each of its own vertices, and these are others")
            x = x.new_zeros(len(rows), x.shape[1]).index_copy(0, torch.tensor([rows[each] for each in given.ids]), x)
    elif features is not None:
        raise ValueError("the model was trained without features of yours; leave out --features")
    with torch.no_grad():
        outputs = scorer(x, *listed.read(vertices))
    if not outputs.isfinite().all():
        raise ValueError("the model's outputs are not finite: the features are too large for it")
    return vertices, outputs


def _score(scorer: Scorer, given: argparse.Namespace) -> None:
    about, out = scorer.about, given.out
    if out.suffix != ".csv":
        raise ValueError("--out must end in .csv")
    if out.exists() and (not given.overwrite or any(path and out.samefile(path) for path in _inputs(given))):
        raise ValueError(f"{out} exists; name another file, or add --overwrite unless it is an input")
    if given.pairs and about["task"] != "link":
        raise ValueError("--pairs is for a model of links")
    threshold = _threshold(about, given.threshold)
    reading = Reading(**{each.name: getattr(given, each.name) for each in fields(Reading)})
    vertices, outputs = outputs_for(scorer, given.edges, given.features, reading)
    columns: dict[str, Iterable[Any]] = {"id": vertices.ids}
    if given.pairs:
        pairs, _ = EdgeFile(given.pairs, about, reading, with_weights=False).read(vertices)
        columns = {name: [vertices.ids[row] for row in end] for name, end in zip(_ENDS, pairs.tolist(), strict=True)}
        with torch.no_grad():
            columns["score"] = scorer.score_pairs(outputs, pairs).numpy()
    else:
        if vertices.num_sources:
            columns["side"] = (_ENDS[row >= vertices.num_sources] for row in range(len(outputs)))
        columns |= _vertex_columns(scorer, outputs, threshold)
    _write(out, columns)


def _inputs(given: argparse.Namespace) -> tuple[Path | None, ...]:
    return given.edges, given.features, given.pairs


def _threshold(about: dict[str, Any], asked: str | None) -> float | None:
    if asked is None:
        return None
    value = about["threshold"] if asked == "validation" else float(asked)
    if about["positive_class"] is None or value is None or not 0 <= value <= 1:
        raise ValueError("--threshold is for two classes, and is a probability, or validation if the run chose one")
    return value


def _vertex_columns(scorer: Scorer, outputs: Tensor, threshold: float | None) -> dict[str, Iterable[Any]]:
    """As `dgcn predict` names them."""

    def spread(prefix: str, titles: Iterable[Any], values: Tensor) -> dict[str, Iterable[Any]]:
        return {f"{prefix}_{title}": column for title, column in zip(titles, values.numpy().T, strict=True)}

    task, names, positive = scorer.about["task"], scorer.class_names, scorer.about["positive_class"]
    if task == "link":
        return spread("embedding", range(outputs.shape[1]), outputs)
    if task == "regression":
        return spread("prediction", names, outputs) if names[1:] else {"prediction": outputs[:, 0].numpy()}
    chances = scorer.probabilities(outputs)
    if task == "multilabel":
        separator = next((mark for mark in ";|," if mark not in "".join(names)), "\n")
        chosen = [separator.join(names[label] for label in np.flatnonzero(row)) for row in (outputs > 0).numpy()]
    elif threshold is None:
        chosen = [names[index] for index in outputs.argmax(1).tolist()]
    else:
        chosen = [names[positive if chance >= threshold else 1 - positive] for chance in chances[:, positive].tolist()]
    return {"prediction": chosen, **spread("probability", names, chances)}


def _write(path: Path, columns: dict[str, Iterable[Any]]) -> None:
    """Whole or not at all. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def safe(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("x", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows(map(safe, row) for row in zip(*columns.values(), strict=True))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _parser() -> argparse.ArgumentParser:
    about = "Score a graph with the model in this folder. Each run first checks the model on its sample."
    parser = argparse.ArgumentParser("score.py", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("--edges", type=Path, metavar="FILE", help="delimited text, .npy, or .npz, which may hold the features too")
    add("--features", type=Path, metavar="FILE", help="a table with the training's columns, .npy or .npz")
    add("--pairs", type=Path, metavar="FILE", help="for links: score these pairs, and not the vertices")
    add("--out", type=Path, metavar="FILE.csv", help="a row for each vertex or pair")
    add("--overwrite", action="store_true", help="replace FILE.csv")
    add(
        "--threshold", metavar="P", help="of two classes, predict the positive one from this probability, or validation"
    )
    add("--check", action="store_true", help="only check the model on its sample")
    add("--encoding", default=Reading.encoding, help="of text files (UTF-8)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the edges, and any row of 0,1,2, have one")
    for role in ("source", "target", "weight"):
        add(f"--{role}-column", metavar="C", help="in the edges: a name, or a position from 0 (as in training)")
    add("--id-base", type=int, choices=(0, 1), help="the id of the first row of features that have no ids")
    return parser
