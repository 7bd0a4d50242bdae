"""`python -m tests.launch.sabotage FLAGS` is the trainer, with faults that a test sets off by signalling one rank."""

import signal
import sys
import time

RAISE, EXHAUST_MEMORY, HANG = signal.SIGUSR2, signal.SIGALRM, signal.SIGVTALRM


def _raise(*_):
    raise ZeroDivisionError("sabotaged")


def _exhaust_memory(*_):
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def _hang(*_):
    time.sleep(3600)


def _at_the_next_step(fault):
    """Raised from the handler itself, the error could land in a finaliser, which would swallow it."""

    def arm(*_):
        sys.modules["dgcn.train.updates"].Updater.step = fault

    return arm


if __name__ == "__main__":
    from dgcn.train.cli import main

    signal.signal(RAISE, _at_the_next_step(_raise))
    signal.signal(EXHAUST_MEMORY, _at_the_next_step(_exhaust_memory))
    signal.signal(HANG, _hang)
    sys.exit(main())
