"""The ranks of `dgcn.fit(nproc=N)`: `python -m dgcn.workflow SETTINGS.json ANSWER.json`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcn.errors import DgcnError
from dgcn.launch import run_command
from dgcn.train.config import TrainConfig, make_config

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(request: str, answer: str) -> int:
    config = make_config(TrainConfig(json.loads(Path(request).read_text())))

    def body(world: Communicator) -> int:
        from dgcn.train.job import train

        def reply(ending: dict[str, Any]) -> None:
            if world.rank == 0:
                Path(answer).write_text(json.dumps(ending))

        try:
            outcome = train(world, config)
        except DgcnError as error:
            reply({"error": type(error).__name__, "message": str(error)})
            raise
        reply(asdict(outcome))
        return 128 + outcome.signal if outcome.signal else 0

    return run_command("dgcn.workflow", [request, answer], config.launch, body)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
