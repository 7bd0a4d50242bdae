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


if __name__ == "__main__":
    from dgcn.train.cli import main

    for number, handler in ((RAISE, _raise), (EXHAUST_MEMORY, _exhaust_memory), (HANG, _hang)):
        signal.signal(number, handler)
    sys.exit(main())
