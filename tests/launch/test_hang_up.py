"""A terminal that closes under a job."""

import os
import signal
import sys

import pytest

from tests.launch.jobs import FOR_EVER, training
from tests.support.runs import saved_epochs

pytestmark = pytest.mark.cluster

# Stands for a terminal window: runs the command in a terminal, closes that on SIGUSR2, and passes on the exit status.
WINDOW = """
import fcntl, os, pty, signal, struct, sys, termios
pid, terminal = pty.fork()
if not pid:
    os.execv(sys.argv[1], sys.argv[1:])
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
signal.signal(signal.SIGUSR2, signal.default_int_handler)
try:
    while True:
        os.write(1, os.read(terminal, 4096))
except KeyboardInterrupt:
    os.close(terminal)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.mark.parametrize("size", [1, 2])
def test_closing_the_terminal_saves_a_checkpoint(site, size):
    job = site.job().start(sys.executable, "-c", WINDOW, sys.executable, *training(*FOR_EVER, "--nproc", size))
    job.await_epoch().commands[0].send_signal(signal.SIGUSR2)
    assert job.finish() == [128 + signal.SIGHUP]
    assert saved_epochs(job.run) == [job.epochs()]


def test_under_nohup_the_run_goes_on(site):
    job = site.job().start("nohup", sys.executable, *training(*FOR_EVER, "--nproc", 2)).await_epoch()
    for process in job.processes():
        os.kill(process.pid, signal.SIGHUP)
    job.await_epoch(job.epochs() + 10).commands[0].terminate()
    assert job.finish() == [128 + signal.SIGTERM]
