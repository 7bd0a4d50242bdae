"""Starting MPI safely. Merely importing `mpi4py.MPI` initialises it, and can abort the process."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import sys
import warnings
from contextlib import suppress
from typing import Any

from dgcn.errors import UsageError
from dgcn.launch.options import LaunchOptions

_REMEDY = (
    "load the launcher's MPI module, point MPI4PY_LIBMPI at its libmpi, or rebuild with "
    "`MPICC=mpicc pip install --force-reinstall --no-binary mpi4py mpi4py`"
)
_STANDARD_ERROR = 2


def start_mpi(one_host: bool, timeout: float = LaunchOptions.timeout) -> Any:
    """MPI's world communicator."""
    if one_host and "mpi4py.MPI" not in sys.modules:
        # Open MPI's network transports listen on every interface. Shared memory stays, with its variant for GPUs.
        os.environ.setdefault("OMPI_MCA_btl", "^tcp,ofi,openib,uct,usnic")
    if not hasattr(sys.excepthook, "aborts_mpi"):
        sys.excepthook = _aborting(sys.excepthook)
    mpi = _load_mpi()
    if mpi.Is_finalized():
        raise UsageError("MPI has been finalised already, and cannot be started again in this process")
    if not mpi.Is_initialized():
        if "OMPI_COMM_WORLD_RANK" in os.environ and mpi.get_vendor()[0] != "Open MPI":
            raise _mismatch("Open MPI's mpirun")  # MPICH would abort the process
        # MPI's start waits for every rank and holds the GIL, so only faulthandler's thread can end it at a deadline.
        faulthandler.dump_traceback_later(timeout, exit=True, file=_STANDARD_ERROR)
        try:
            mpi.Init_thread()
        finally:
            faulthandler.cancel_dump_traceback_later()
    return mpi.COMM_WORLD


def start_matching_mpi(rank: int, size: int, one_host: bool, timeout: float) -> Any:
    """MPI's world communicator, checked against what the launcher says."""
    world = start_mpi(one_host, timeout)
    if (world.Get_rank(), world.Get_size()) != (rank, size):
        raise _mismatch(f"it started {size} ranks, but each sees a world of {world.Get_size()}")
    return world


def mpi_is_cuda_aware() -> bool | None:
    """Whether the library says that it takes buffers in GPU memory. None before MPI has started, when it cannot say."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    library = ctypes.CDLL(mpi.__file__)  # whose symbols include those of the libraries that it links
    if not hasattr(library, "MPIX_Query_cuda_support") or not library.MPIX_Query_cuda_support():
        return False
    with suppress(ValueError):  # Open MPI 4 answers for its build, even if this switch has turned the support off
        return ctypes.c_bool.in_dll(library, "opal_cuda_support").value
    return True


def _load_mpi() -> Any:
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")  # every rank would say it
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(f"mpi4py cannot load MPI ({str(error).splitlines()[0]}); {_REMEDY}") from error
    return MPI


def _mismatch(evidence: str) -> UsageError:
    vendor, version = _load_mpi().get_vendor()
    library = f"{vendor} {'.'.join(map(str, version))}"
    return UsageError(f"mpi4py uses {library}, which does not match the launcher ({evidence}); {_REMEDY}")


def _aborting(hook: Any) -> Any:
    """After an uncaught exception, finalising MPI would wait for ever for ranks that wait for this one."""

    def abort_at_exit(*error: Any) -> None:
        hook(*error)
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(1)

    abort_at_exit.aborts_mpi = True  # type: ignore[attr-defined]
    return abort_at_exit
