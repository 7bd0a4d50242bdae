"""Which metrics there are for which task. Free of torch, for the command line and the report."""

from __future__ import annotations

import re

from dgcn.errors import UsageError

_CLASSIFICATION = ("accuracy", "micro_f1", "macro_f1", "roc_auc", "average_precision")
_REGRESSION = ("rmse", "mae", "r2")

_LINKS = ("roc_auc", "average_precision", "hits@K", "mrr", "recall@K", "ndcg@K")
METRICS = tuple(dict.fromkeys((*_CLASSIFICATION, *_REGRESSION, *_LINKS, "loss")))
LOWER_IS_BETTER = frozenset({"loss", "rmse", "mae"})
BY_SOURCE = ("recall", "ndcg")
"""The kinds of metric that rank all of a source's candidates, and so need no negatives."""


def cutoff_of(name: str) -> tuple[str, int]:
    """The two parts of a name such as hits@20. A metric without a cutoff has 0."""
    kind, _, cutoff = name.partition("@")
    return kind, int(cutoff or 0)


def is_among(name: str, metrics: tuple[str, ...] = METRICS) -> bool:
    """In `metrics`, K stands for a number from 1 to 9,999."""
    return not name.endswith("@K") and re.sub(r"@[1-9][0-9]{0,3}$", "@K", name) in metrics


def usual_metrics(task: str, classes: int) -> tuple[str, ...]:
    """What is worth reporting for a task; the first is its default."""
    if task == "link":
        return ("roc_auc", "average_precision", "hits@20", "mrr")
    if task == "regression":
        return _REGRESSION
    if task == "multilabel":
        return ("micro_f1", "macro_f1") if classes > 1 else ("roc_auc", "average_precision", "micro_f1")
    return ("roc_auc", "average_precision", "accuracy") if classes == 2 else ("accuracy",)


def chosen_metric(name: str, task: str, classes: int) -> str:
    """`name`, or for "auto" the task's default."""
    if name == "auto":
        return usual_metrics(task, classes)[0]
    fitting = (*{"regression": _REGRESSION, "link": _LINKS}.get(task, _CLASSIFICATION), "loss")
    if not is_among(name, fitting):
        raise UsageError(f"the metric {name!r} does not fit a {task} task; choose from {', '.join(fitting)}")
    return name
