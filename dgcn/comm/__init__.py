"""The only door to the wire: asynchronous collectives that count their bytes."""

from dgcn.comm.base import Communicator, Done, Kind, Reduction, Traffic, Work, bytes_of
from dgcn.comm.control import all_equal, gather_json, require_same, together
from dgcn.comm.local import LocalCommunicator
from dgcn.comm.lockstep import meet
from dgcn.comm.uneven import exchange, exchange_bytes

__all__ = [
    "Communicator",
    "Done",
    "Kind",
    "LocalCommunicator",
    "Reduction",
    "Traffic",
    "Work",
    "all_equal",
    "bytes_of",
    "exchange",
    "exchange_bytes",
    "gather_json",
    "meet",
    "require_same",
    "together",
]
