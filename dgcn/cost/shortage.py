"""What to tell a user whose GPU has run out of memory."""

from __future__ import annotations

import math
from dataclasses import replace

from dgcn._util.units import readable_memory
from dgcn.cost.choice import choose
from dgcn.cost.gpu_memory import runtime_bytes
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.statistics import GraphStatistics
from dgcn.layout import GridShape

_MOST_DOUBLINGS = 7


def advise_on_shortage(statistics: GraphStatistics, shape: GridShape, room: int, wanted: int) -> str:
    """The need, and a grid that would fit. On `shape`, a rank had `room` bytes for tensors, and wanted more.

    What was seen outranks the model: if that predicts less, all its predictions are scaled up to match.
    """
    runtime = runtime_bytes(shape)
    predicted = predict(statistics, shape).peak_device_memory_bytes - runtime
    scale, memory = max(1.0, max(wanted, room + 1) / predicted), runtime + room

    def corrected(other: GridShape) -> Prediction:
        prediction, fixed = predict(statistics, other), runtime_bytes(other)
        size = fixed + scale * (prediction.peak_device_memory_bytes - fixed)
        return replace(prediction, peak_device_memory_bytes=math.ceil(size))

    need = f"{'at least' if scale > 1 else 'a predicted'} {readable_memory(corrected(shape).working_memory_bytes)}"
    shortage = f"grid {shape} needs {need} a GPU, and {readable_memory(memory)} is available"
    for ranks in (shape.size << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
        best = choose([corrected(other) for other in GridShape.all_for(ranks)], memory)[0]
        if (size := best.working_memory_bytes) <= memory:
            return f"{shortage}; {ranks:,} GPUs with --grid {best.shape} should fit, at {readable_memory(size)} each"
    return f"{shortage}; no grid of up to {ranks:,} GPUs would fit, so use a smaller model or more free memory"
