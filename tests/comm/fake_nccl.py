"""torch's `ProcessGroupNCCL` as far as dgcn uses it, on CPU tensors and with faults on demand. gloo moves the bytes."""

import threading
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist


def nccl_error(last_error):
    """In the form of torch's C10D_NCCL_CHECK."""
    return dist.DistBackendError(
        "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, unhandled cuda error "
        "(run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n"
        f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{last_error}"
    )


@contextmanager
def fake_nccl(**faults):
    """Yields the back ends as they are made. A method named in `faults` first raises an error, or calls a function."""
    made = []

    class Backend:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.timeout, self.ending = options._timeout, None
            self._arguments, self._gloo = (store, rank, size), None
            made.append(self)

        def __getattr__(self, name):
            self._fault(name)
            return getattr(self._gloo, name)

        def eager_connect_single_device(self, device):
            self._fault("eager_connect_single_device")
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = timedelta(seconds=60)
            self._gloo = dist.ProcessGroupGloo(*self._arguments, options)

        def _set_default_timeout(self, timeout):
            self.timeout = timeout

        def shutdown(self):
            self._fault("shutdown")
            self.ending = "shutdown"

        def abort(self):
            self._fault("abort")
            self.ending = "abort"

        def _fault(self, name):
            if isinstance(fault := faults.get(name), Exception):
                raise fault
            if fault is not None:
                fault()

    with mock.patch.multiple(dist, create=True, ProcessGroupNCCL=Backend, is_nccl_available=lambda: True):
        yield made


@contextmanager
def stuck():
    """A function that blocks until the block ends."""
    released = threading.Event()
    try:
        yield released.wait
    finally:
        released.set()
