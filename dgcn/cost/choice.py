"""Which grid to use."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dgcn._util.units import readable_bytes, readable_memory
from dgcn.cost.prediction import Prediction, predict
from dgcn.cost.statistics import GraphStatistics
from dgcn.layout import GridShape

# A nominal rank, which serves only to weigh messages and uneven work against bytes.
_BYTES_PER_SECOND = 1.25e9
_SECONDS_PER_MESSAGE = 20e-6
_SPARSE_FLOPS = 2e10
_DENSE_FLOPS = 1e11

# Bytes are counted and time is guessed, so time decides only when the difference is plain.
_PLAINLY_FASTER = 0.8
_SECONDS_WORTH_SAVING = 0.01


def best_grid(statistics: GraphStatistics, ranks: int, memory: float = math.inf) -> tuple[Prediction, str]:
    """What `--grid auto` takes among all grids of so many ranks, and why."""
    return choose([predict(statistics, shape) for shape in GridShape.all_for(ranks)], memory)


def choose(predictions: Sequence[Prediction], memory: float = math.inf) -> tuple[Prediction, str]:
    """The best of some grids for ranks that have `memory` bytes each, and the reason in a line."""
    fitting = [prediction for prediction in predictions if prediction.working_memory_bytes <= memory]
    if not fitting:
        best = min(predictions, key=lambda prediction: prediction.working_memory_bytes)
        needed = readable_memory(best.working_memory_bytes)
        return (
            best,
            f"the least memory, though a predicted {needed} a rank is more than the {readable_memory(memory)} there is",
        )

    best, *others = sorted(fitting, key=lambda prediction: (prediction.epoch_bytes, _seconds(prediction)))
    fastest = min(fitting, key=_seconds)
    if _seconds(fastest) < min(_PLAINLY_FASTER * _seconds(best), _seconds(best) - _SECONDS_WORTH_SAVING):
        latency_saved = (best.messages - fastest.messages) * _SECONDS_PER_MESSAGE
        merit = "fewer messages" if 2 * latency_saved > _seconds(best) - _seconds(fastest) else "a more even load"
        return fastest, f"{merit} than {best.shape}, which sends {_traffic(best)}; {_outlook(fastest)}"

    leanest = min(predictions, key=lambda prediction: prediction.epoch_bytes)
    if leanest.epoch_bytes < best.epoch_bytes:
        needed = readable_memory(leanest.working_memory_bytes)
        return best, f"the fewest bytes that fit ({leanest.shape} needs {needed} a rank); {_outlook(best)}"
    if not others:
        return best, _outlook(best)
    return best, f"the fewest bytes ({others[0].shape} sends {_traffic(others[0])}); {_outlook(best)}"


def _seconds(prediction: Prediction) -> float:
    network = prediction.busiest_bytes / _BYTES_PER_SECOND + prediction.messages * _SECONDS_PER_MESSAGE
    return network + prediction.sparse_flops / _SPARSE_FLOPS + prediction.dense_flops / _DENSE_FLOPS


def _traffic(prediction: Prediction) -> str:
    return readable_bytes(prediction.epoch_bytes)


def _outlook(prediction: Prediction) -> str:
    return f"predicted {_traffic(prediction)} an epoch and {readable_memory(prediction.working_memory_bytes)} a rank"
