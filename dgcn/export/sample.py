"""An export's sample: a small synthetic graph in files of the training's form, and dgcn's own outputs for it."""

from __future__ import annotations

import copy
import csv
import json
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dgcn.comm import LocalCommunicator
from dgcn.export.plain import Plain, in_original_order
from dgcn.export.scorer.command import EXPECTED
from dgcn.export.scorer.files import Vertices
from dgcn.grid import Grid
from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import Store
from dgcn.runs.console import Console
from dgcn.runs.seen import Seen
from dgcn.runs.tensor_file import LazyTensor
from dgcn.trained.inference import Inference
from dgcn.trained.run import TrainedRun

_VERTICES = 24
_EMBEDDING = "embedding.weight"


def write_sample(run: TrainedRun, plain: Plain, folder: Path) -> None:
    """It holds none of the user's edges or features."""
    about, rng = plain.about, np.random.default_rng(0)
    own = Vertices(plain.ids or list(map(str, range(_VERTICES))), about["num_sources"])
    # A table inside a model of the user's cannot be cut down to some vertices.
    count = None if run.users and "vertices" in run.record.identity else _VERTICES
    sources, targets = (list(own.rows_by_id(side))[:count] for side in (0, 1))
    folder.mkdir()
    reading = {"header": True, "source_column": "source", "target_column": "target"}
    reading |= {"weight_column": "weight"} if about["edges"]["weighted"] else {}
    _write(folder / "edges.csv", [("source", "target", "weight"), *_edges(sources, targets, about, rng)])
    flags: dict[str, Any] = reading | {"header": "edges", "edges": str(folder / "edges.csv"), "comment": "none"}
    if about["features"]["random_seed"] is None:
        flags |= _write_features(folder / "features.csv", sources, run, rng)
    if about["task"] == "link":
        flags["split_fractions"] = "1,0,0"
    with tempfile.TemporaryDirectory() as scratch:
        request = GraphRequest(**flags, text_ids=True, edge_layout="list")
        vertices, outputs = _outputs(run, plain, write_store(request, Path(scratch, "store"), schema=run.record.schema))
    files = ["edges.csv", "features.csv" if "features" in flags and about["reads_features"] else None]
    (folder / EXPECTED).write_text(
        json.dumps({"files": files, "reading": reading, "vertices": vertices, "outputs": outputs})
    )


def _edges(
    sources: Sequence[str], targets: Sequence[str], about: dict[str, Any], rng: np.random.Generator
) -> Iterable[tuple[str, str, float]]:
    """Each vertex has one. There are repeats and a self-loop, so that the check covers how those are treated."""
    steps = np.arange(max(len(sources), len(targets)))
    ends = [np.concatenate([steps % len(sources), rng.integers(len(sources), size=_VERTICES), [0, 0, 0]])]
    ends.append(np.concatenate([(steps + 1) % len(targets), rng.integers(len(targets), size=_VERTICES), [0, 1, 1]]))
    varies = about["edges"]["duplicates"] != "merge"
    for number, (source, target) in enumerate(zip(ends[0], ends[1] % len(targets), strict=True)):
        yield sources[source], targets[target], 0.5 + (source + target + varies * number) % 3


def _write_features(path: Path, ids: Sequence[str], run: TrainedRun, rng: np.random.Generator) -> dict[str, Any]:
    """Returns the flags that read them."""
    features = run.record.schema["features"]
    steps = {step["name"]: step for step in features["steps"]}
    usual = run.record.feature_statistics or {}
    centre, spread = usual.get("mean", 0), usual.get("deviation", 1)
    if "standardize" in steps:
        centre, spread = steps["standardize"]["mean"], steps["standardize"]["scale"]
    values = np.add(centre, np.multiply(spread, rng.uniform(-1, 1, (len(ids), features["width"]))))
    cells = np.char.mod("%.6e", values).astype(object)

    plain = [{"name": str(place), "kind": "number", "width": 1} for place in range(features["width"])]
    encoding = features["encoding"] or {"id": "id", "named": False, "columns": plain}
    columns, start = [] if encoding["id"] is None else [[encoding["id"], *ids]], 0
    for spec in encoding["columns"]:
        kind, width = spec["kind"], spec["width"]
        drawn = rng.integers(max(1, width), size=len(ids)).tolist()
        if kind == "category":
            column = [spec["categories"][place] if width else "" for place in drawn]
        elif kind == "indices":
            column = [f"[{place} {width - 1 - place}]" if width else "[]" for place in drawn]
        else:
            column = [row[0] if kind == "number" else f"[{' '.join(row)}]" for row in cells[:, start : start + width]]
            column[-1] = "nan" if "impute" in steps else column[-1]
        columns.append([spec["name"], *column])
        start += width
    _write(path, list(zip(*columns, strict=True))[not encoding["named"] :])
    flags = {"features": str(path), "id_column": "none" if encoding["id"] is None else "0", "label_column": "none"}
    return flags | ({"header": "edges,features"} if encoding["named"] else {"no_header": "features"})


def _outputs(run: TrainedRun, plain: Plain, store: Store) -> tuple[list[tuple[int, str]], list[list[float]]]:
    """Each vertex's side and id, and its outputs, in float32 whatever the run's type."""
    order, ids = in_original_order(store)
    vertices = [(int(0 < store.facts.num_sources <= row), name) for row, name in enumerate(ids)]
    run = copy.copy(run)
    run.stored = replace(run.stored, flags=run.stored.flags | {"dtype": "float32"})
    if run.settings.embedding_dim:
        assert run.weights is not None and plain.ids is not None
        rows = [Vertices(plain.ids, plain.about["num_sources"]).rows_by_id(side) for side in (0, 1)]
        table = LazyTensor.of(plain.weights[_EMBEDDING][[rows[side][name] for side, name in vertices]])
        run.weights = replace(run.weights, tensors=run.weights.tensors | {_EMBEDDING: table})
    with ExitStack() as stack:
        silent = Console(speaks=False, quiet=True)
        outputs = Inference(Grid(LocalCommunicator()), run, store, "auto", Seen(), silent, stack).outputs()
    return vertices, outputs[order].tolist()


def _write(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
