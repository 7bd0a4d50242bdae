"""From a command line to a running evaluation. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn.evaluate.options import EvaluateConfig, parse_config
from dgcn.launch import run_job

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("dgcn.evaluate", argv, parse_config, _job)


def _job(world: Communicator, config: EvaluateConfig) -> None:
    from dgcn.evaluate.job import evaluate

    evaluate(world, config)


if __name__ == "__main__":
    sys.exit(main())
