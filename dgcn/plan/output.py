"""Advice as a table or as JSON."""

from __future__ import annotations

import json
import math
from dataclasses import asdict

from dgcn._util.units import readable_bytes, readable_memory
from dgcn.config.model import ModelOptions
from dgcn.cost.prediction import Prediction
from dgcn.cost.statistics import GraphStatistics
from dgcn.plan.advice import Advice

_FORMAT_VERSION = 1
_GROUPS = ("", "", "memory", "activations", "gradients", "busiest", "messages", "GFLOP", "set-up")
_COLUMNS = ("ranks", "grid", "a rank", "an epoch", "an epoch", "rank", "a rank", "a rank", "once")


def as_text(statistics: GraphStatistics, model: ModelOptions, advice: Advice, memory: float) -> str:
    sizes, workload = statistics.sizes, statistics.workload
    rows = [_GROUPS, _COLUMNS, *map(_cells, advice.predictions)]
    if workload.device == "cuda":
        on_gpu = [readable_memory(prediction.peak_device_memory_bytes) for prediction in advice.predictions]
        rows[0] = (*_GROUPS[:2], "host", *_GROUPS[3:])
        rows = [(*row[:2], cell, *row[2:]) for row, cell in zip(rows, ["GPU", "a rank", *on_gpu], strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    for line, prediction in enumerate(advice.predictions, 2):
        if prediction.working_memory_bytes > memory:
            table[line] += "  does not fit"
    bits = "exact" if workload.activation_bits == 32 else f"{workload.activation_bits}-bit"
    share, task = (
        (f" ({sizes.train_share:.1%} train)", f"{sizes.classes:,} classes") if sizes.classes else ("", "links")
    )
    width = workload.trace.pair_width or model.hidden
    lines = [
        f"Prediction, not a measurement, from {statistics.basis}",
        f"graph  {sizes.vertices:,} vertices{share}, {sizes.entries:,} edges, {sizes.features:,} features, {task}",
        f"model  {model.model}, {model.layers} layers of width {width}, {bits} exchange, dense reducer",
        *([_about_gpus(workload.kernel, memory)] if workload.device == "cuda" else []),
        "",
        *table,
        "",
        advice.verdict,
    ]
    return "\n".join(lines).rstrip()


def _about_gpus(kernel: str, memory: float) -> str:
    size = readable_memory(memory) if memory < math.inf else "no size given"
    return f"GPUs   {size}, {kernel} kernel; their memory is reckoned from the code, and not calibrated on a device"


def _cells(prediction: Prediction) -> tuple[str, ...]:
    gigaflops = (prediction.sparse_flops + prediction.dense_flops) / 1e9
    return (
        f"{prediction.shape.size:,}",
        str(prediction.shape),
        readable_memory(prediction.peak_memory_bytes),
        readable_bytes(prediction.activation_bytes),
        readable_bytes(prediction.gradient_bytes),
        readable_bytes(prediction.busiest_bytes),
        f"{prediction.messages:,}",
        f"{gigaflops:,.0f}" if gigaflops >= 100 else f"{gigaflops:.3g}",
        readable_bytes(prediction.setup_bytes),
    )


def as_json(statistics: GraphStatistics, model: ModelOptions, advice: Advice, memory: float) -> str:
    def figures(prediction: Prediction) -> dict[str, object]:
        counts = {name: value for name, value in vars(prediction).items() if isinstance(value, int)}
        return {
            "ranks": prediction.shape.size,
            "grid": str(prediction.shape),
            "fits": prediction.working_memory_bytes <= memory if memory < math.inf else None,
            **counts,
        }

    settings = {name: value for name, value in vars(statistics.workload).items() if name != "trace"}
    document = {
        "format_version": _FORMAT_VERSION,
        "basis": statistics.basis,
        "graph": asdict(statistics.sizes),
        "workload": asdict(model) | settings,
        "predictions": list(map(figures, advice.predictions)),
        "recommended": advice.recommended and str(advice.recommended),
    }
    return json.dumps(document, indent=2)
