"""The errors that users are meant to read."""

_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "std::bad_alloc", "not enough memory", "_ALLOC_FAILED")


class DgcnError(Exception):
    """A problem that the user can act on. Commands print its message as one line, with no traceback."""


class UsageError(DgcnError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class DataError(DgcnError, ValueError):
    """A file that is missing, damaged or ambiguous."""


class DivergenceError(DgcnError):
    """Training has made a loss or weights that are not finite."""


class CommunicationError(DgcnError, RuntimeError):
    """A collective that failed or passed its deadline."""


class AssemblyWarning(UserWarning):
    """An operation cannot run on sharded rows, so every rank assembles its operands. The result is right."""


def error_named(name: str) -> type[DgcnError]:
    """The class of an error that another process has reported."""
    return {kind.__name__: kind for kind in (UsageError, DataError, DivergenceError)}.get(name, DgcnError)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
    )
