"""`--tensorboard`: the metrics again, as TensorBoard events."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dgcn.errors import UsageError


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the tensorboard package: pip install tensorboard")


class TensorBoardLog:
    """A failure to write only ends the logging, since metrics.jsonl has the same numbers."""

    def __init__(self, folder: Path, first_epoch: int, warn: Callable[[str], None]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._warn = warn
        self._writer: Any = None
        with self._guard():
            # Purging hides the epochs that a killed job logged after its last checkpoint.
            self._writer = SummaryWriter(str(folder), purge_step=first_epoch)

    def add(self, line: dict[str, Any], *, flush: bool) -> None:
        if self._writer is None:
            return
        scalars = {name: value for name, value in line.items() if name not in ("epoch", "bytes")}
        with self._guard():
            for name, value in (scalars | {f"bytes/{kind}": size for kind, size in line["bytes"].items()}).items():
                self._writer.add_scalar(name, value, line["epoch"])
            if flush:
                self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with self._guard():
                self._writer.close()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(f"TensorBoard logging has stopped: {error}")
            self._writer = None
