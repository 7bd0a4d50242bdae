"""The only door to the wire: asynchronous collectives that count their bytes."""

from dgcn.comm.base import Communicator, Done, Kind, Reduction, Traffic, Work
from dgcn.comm.control import gather_json, together
from dgcn.comm.local import LocalCommunicator

__all__ = [
    "Communicator",
    "Done",
    "Kind",
    "LocalCommunicator",
    "Reduction",
    "Traffic",
    "Work",
    "gather_json",
    "together",
]
