"""From a command line to a running job. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn.config import cagnet
from dgcn.errors import DgcnError
from dgcn.launch import fail_early, run_command
from dgcn.train.config import parse_config

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        config = parse_config(arguments)
        if config.download_only:
            return cagnet.download(config.data)
    except DgcnError as error:
        return fail_early(str(error))

    def body(world: Communicator) -> int:
        from dgcn.train.job import train

        signal = train(world, config).signal
        return 128 + signal if signal else 0

    return run_command("dgcn.train", arguments, config.launch, body)
