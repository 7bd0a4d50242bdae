"""From a command line to a check of the job. torch loads only once the flags are known to be good."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dgcn._util.arguments import options_from
from dgcn._util.flags import command_parser, declared
from dgcn._util.stdout import say
from dgcn.errors import DgcnError
from dgcn.launch import LaunchOptions, Parser, fail_early, run_command

if TYPE_CHECKING:
    from dgcn.comm import Communicator

_ABOUT = """Show each rank's host, device, threads, kernel and transport, check its GPU, and measure the links.
Start it as you would start training: under mpirun, srun or torchrun, or with --nproc."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = command_parser(Parser, "doctor", "[options]", _ABOUT, declared(LaunchOptions))
    try:
        options = options_from(LaunchOptions, parser.parse_args(arguments))
    except DgcnError as error:
        return fail_early(str(error))

    def body(world: Communicator) -> int:
        from dgcn.doctor.examination import examine

        for line in examine(world):
            if world.rank == 0:
                say(line)
        return 0

    return run_command("dgcn.doctor", arguments, options, body)


if __name__ == "__main__":
    sys.exit(main())
