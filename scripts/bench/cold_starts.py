"""Start processes at once on an empty cache, as if on several hosts whose file system has a broken `flock`.

    python -m scripts.bench.cold_starts [--starts 20] [--hosts 4]

A start succeeds if all end well with the same sound store, and just one of them has written it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.bench.common import print_table

FLOCKS = {"errno 524": 524, "ENOLCK": 37, "local to each host": 0}

_HOST = """
import fcntl, socket, sys
def flock(*_):
    if int(sys.argv[2]):
        raise OSError(int(sys.argv[2]), "no flock")
fcntl.flock, socket.gethostname = flock, lambda: sys.argv[1]
from dgcn.partition import GraphRequest, ensure_store
print(flush=True)
input()
store = ensure_store(GraphRequest(graph="synthetic"), show_progress=True)
store.verify()
print(store.path)
"""


def start_cold(cache: Path, flock: str, hosts: int) -> int:
    """How many wrote the store; 0 if any failed or ended with another."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "DGCN_CACHE": str(cache)}
    commands = ([sys.executable, "-c", _HOST, f"node{host}", str(FLOCKS[flock])] for host in range(hosts))
    processes = [subprocess.Popen(command, env=environment, text=True, **pipes) for command in commands]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    paths, errors = zip(*(process.communicate(timeout=300) for process in processes), strict=True)
    agreed = len(set(paths)) == 1 and not any(process.returncode for process in processes)
    return "".join(errors).count("writing the store") if agreed else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--hosts", type=int, default=4)
    arguments = parser.parse_args()

    def succeeds(flock: str) -> bool:
        with tempfile.TemporaryDirectory() as cache:
            return start_cold(Path(cache), flock, arguments.hosts) == 1

    counts = ((flock, sum(succeeds(flock) for _ in range(arguments.starts))) for flock in FLOCKS)
    print_table(["flock", "Starts that succeed"], ([flock, f"{n} of {arguments.starts}"] for flock, n in counts))


if __name__ == "__main__":
    main()
