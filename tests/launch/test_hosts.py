"""Two network namespaces as two hosts, joined by one link."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.launch.jobs import FOR_EVER, training
from tests.support.ranks import REPOSITORY, mpirun

pytestmark = pytest.mark.cluster

ADDRESSES = {"node01": "192.0.2.1", "node02": "192.0.2.2"}
TIMEOUT = 5


class Host:
    """As on Debian, its own name resolves to loopback."""

    def __init__(self, name, folder, stack):
        names = folder / f"{name}.hosts"
        entries = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
        names.write_text("".join(f"{address} {host}\n" for host, address in entries.items()))
        script = 'hostname "$1" && mount --bind "$2" /etc/hosts && ip link set lo up && echo up && exec cat'
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh", name, names]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"cannot set up namespaces: {holder.stderr.read().strip()}")
        self.pid = holder.pid
        self.enter = ("nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount", "--wd=.")

    def ip(self, *commands):
        done = subprocess.run([*self.enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, stderr=-1)
        if done.returncode:
            pytest.skip(f"cannot set up a virtual link: {done.stderr.strip()}")


@contextmanager
def two_hosts(folder):
    if sys.platform != "linux" or os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("namespaces as hosts need Linux, root, util-linux and iproute2")
    with ExitStack() as stack:
        first, second = hosts = [Host(name, folder, stack) for name in ADDRESSES]
        # The first interface of the first host leads nowhere, as a container bridge would.
        first.ip("link add dock0 type veth peer name dock1", "address add 198.51.100.1/24 dev dock0")
        first.ip("link set dock0 up", "link set dock1 up", f"link add eth0 type veth peer name eth0 netns {second.pid}")
        for host, address in zip(hosts, ADDRESSES.values(), strict=True):
            host.ip(f"address add {address}/24 dev eth0", "link set eth0 up")
        yield hosts


def test_mpirun_with_the_example_hostfile(site):
    if "--oversubscribe" not in mpirun(4):
        pytest.skip("the hostfile is Open MPI's")
    with two_hosts(site.folder) as (first, second):
        ssh = site.folder / "enter-second-host"
        ssh.write_text(f'#!/bin/sh\nshift\nexec {" ".join(second.enter)} sh -c "$*"\n')
        ssh.chmod(0o755)
        options = ("--hostfile", REPOSITORY / "scripts/jobs/hostfile", "--mca", "plm_rsh_agent", ssh)
        job = site.job().start(*first.enter, *mpirun(4), *options, sys.executable, *training("--grid", "2x2"))
        site.assert_same_curve(job.succeed())
        counters = subprocess.check_output([*second.enter, "ip", "-s", "link", "show", "eth0"], text=True)
        assert int(counters.split("TX:")[1].splitlines()[1].split()[0]) > 500_000


def test_a_cut_link_ends_both_hosts(site):
    """The ranks have only what srun would tell them, and no launcher ends them.

    Rank 0 is not on the first node, as may happen in a heterogeneous step.
    """
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": "node[01-02]"}
    with two_hosts(site.folder) as hosts:
        job = site.job()
        for rank, host in enumerate(reversed(hosts)):
            job.start(
                *host.enter, sys.executable, *training(*FOR_EVER, "--timeout", TIMEOUT), SLURM_PROCID=rank, **step
            )
        job.await_epoch(6)
        hosts[1].ip("link set eth0 down")
        assert job.finish(TIMEOUT + 30) == [1, 1], job.output
    site.assert_same_curve(job)
    assert len(job.errors) == 2, "each side of the cut speaks for itself"
    assert all(f"timed out after {TIMEOUT} s during" in error and "a cut link" in error for error in job.errors)
    assert {name for name in ADDRESSES for error in job.errors if f"on {name}" in error} == set(ADDRESSES)
