"""From a command line to a running prediction. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn.errors import DgcnError
from dgcn.launch import fail_early, run_command
from dgcn.predict.options import parse_config

if TYPE_CHECKING:
    from dgcn.comm import Communicator


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        config = parse_config(arguments)
    except DgcnError as error:
        return fail_early(str(error))

    def body(world: Communicator) -> int:
        from dgcn.predict.job import predict

        predict(world, config)
        return 0

    return run_command("dgcn.predict", arguments, config.launch, body)


if __name__ == "__main__":
    sys.exit(main())
