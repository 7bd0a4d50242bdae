"""Which metrics there are for which task. Free of torch, for the command line and the report."""

from __future__ import annotations

from dgcn.errors import UsageError

_CLASSIFICATION = ("accuracy", "micro_f1", "macro_f1", "roc_auc", "average_precision")
_REGRESSION = ("rmse", "mae", "r2")

METRICS = (*_CLASSIFICATION, *_REGRESSION, "loss")
LOWER_IS_BETTER = frozenset({"loss", "rmse", "mae"})


def usual_metrics(task: str, classes: int) -> tuple[str, ...]:
    """What is worth reporting for a task; the first is its default."""
    if task == "regression":
        return _REGRESSION
    if task == "multilabel":
        return ("micro_f1", "macro_f1") if classes > 1 else ("roc_auc", "average_precision", "micro_f1")
    return ("roc_auc", "average_precision", "accuracy") if classes == 2 else ("accuracy",)


def chosen_metric(name: str, task: str, classes: int) -> str:
    """`name`, or for "auto" the task's default."""
    if name == "auto":
        return usual_metrics(task, classes)[0]
    fitting = (*(_REGRESSION if task == "regression" else _CLASSIFICATION), "loss")
    if name not in fitting:
        raise UsageError(f"the metric {name!r} does not fit a {task} task; choose from {', '.join(fitting)}")
    return name
