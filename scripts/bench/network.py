"""Run a command in a private network namespace, count the bytes on its loopback, and optionally slow it down.

    python -m scripts.bench.network [--rate 1gbit] -- python -m dgcn.train --graph synthetic --nproc 4

Needs Linux with `unshare`, `ip` and `tc`, and either root or unprivileged user namespaces. The count includes TCP and
IP headers and acknowledgements. All ranks share the one shaped link, so the rate bounds their total.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SETUP = """
set -e
PATH=$PATH:/usr/sbin:/sbin
rate=$1 counters=$2
shift 2
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, glibc takes IPv4 for unconfigured and Slurm resolves nothing
if [ -n "$rate" ]; then tc qdisc add dev lo root tbf rate "$rate" burst 256k limit 64m; fi
if [ -z "$counters" ]; then exec "$@"; fi
trap 'cat /proc/net/dev >"$counters"' EXIT
"$@"
"""


@dataclass(frozen=True)
class Measured:
    returncode: int
    stdout: str
    stderr: str
    bytes: int
    seconds: float


def isolated(command: Sequence[str], rate: str | None = None, counters: Path | None = None) -> list[str]:
    """The command line that runs `command` in a namespace of its own. `rate` is in tc's units, such as "100mbit"."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *user, "sh", "-c", _SETUP, "sh", rate or "", str(counters or ""), *map(str, command)]


def unavailable(rate: str | None = None) -> str | None:
    """Why namespaces (or shaping, given a rate) cannot be used here, or None if they can."""
    if shutil.which("unshare") is None:
        return "private network namespaces need Linux and unshare"
    probe = subprocess.run(isolated(["true"], rate), capture_output=True, text=True)
    return f"cannot set up a private network namespace: {probe.stderr.strip()}" if probe.returncode else None


def loopback_bytes(counters: Path = Path("/proc/net/dev")) -> int:
    """Bytes sent over loopback so far, in the caller's own namespace."""
    line = next(line for line in counters.read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[8])


def measure(
    command: Sequence[str],
    rate: str | None = None,
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | str | None = None,
    capture: bool = True,
) -> Measured:
    """Run `command` to its end in a namespace of its own. At `timeout`, kill all of it and raise `TimeoutExpired`."""
    pipe = subprocess.PIPE if capture else None
    with tempfile.TemporaryDirectory(prefix="dgcn-network-") as folder:
        counters = Path(folder) / "counters"
        start = time.perf_counter()
        line = isolated(command, rate, counters)
        with subprocess.Popen(line, stdout=pipe, stderr=pipe, text=True, env=env, cwd=cwd) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except BaseException:
                _kill_tree(process.pid)
                raise
        seconds = time.perf_counter() - start
        if not counters.exists():
            raise OSError(unavailable(rate) or "the namespace ended before its counter was read")
        return Measured(process.returncode, stdout or "", stderr or "", loopback_bytes(counters), seconds)


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", help="shape the link, in tc's units, such as 1gbit or 100mbit")
    parser.add_argument("command", nargs="+", help="the command, after --")
    arguments = parser.parse_args(argv)
    if reason := unavailable(arguments.rate):
        parser.exit(1, f"error: {reason}\n")
    result = measure(arguments.command, arguments.rate, capture=False)
    print(f"loopback: {result.bytes:,} bytes in {result.seconds:.2f} s", file=sys.stderr)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
