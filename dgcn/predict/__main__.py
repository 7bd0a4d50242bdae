"""From a command line to a running prediction. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn.launch import run_job
from dgcn.predict.options import PredictConfig, parse_config

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("dgcn.predict", argv, parse_config, _job)


def _job(world: Communicator, config: PredictConfig) -> None:
    from dgcn.predict.job import predict

    predict(world, config)


if __name__ == "__main__":
    sys.exit(main())
