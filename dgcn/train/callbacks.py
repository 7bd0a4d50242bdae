"""The callback of `dgcn.fit`, on whichever ranks were given one."""

from __future__ import annotations

import copy
from typing import Any

from dgcn.comm import Communicator, gather_json
from dgcn.errors import DgcnError
from dgcn.train.config import Callback


class Callbacks:
    """Building one is collective."""

    def __init__(self, world: Communicator, own: Callback | None) -> None:
        self._world, self._own = world, own
        self._any = any(gather_json(world, own is not None))
        self._error: Exception | None = None

    def stop_at(self, line: dict[str, Any]) -> bool:
        """Whether any rank's callback asks to stop, or fails. Collective."""
        if not self._any:
            return False
        try:
            stops, failure = self._own is not None and bool(self._own(copy.deepcopy(line))), None
        except Exception as error:
            stops, failure, self._error = True, f"{type(error).__name__}: {error}", error
        answers = gather_json(self._world, [stops, failure])
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                self._error = self._error or DgcnError(f"the callback of rank {rank} raised {failure}")
        return any(stops for stops, _ in answers)

    def raise_any_error(self) -> None:
        """Apart from `stop_at`, so that the epoch can be saved first."""
        if self._error is not None:
            raise self._error
