"""The errors that users are meant to read."""


class DgcnError(Exception):
    """A problem that the user can act on. Commands print its message as one line, with no traceback."""


class UsageError(DgcnError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class DataError(DgcnError, ValueError):
    """A file that is missing, damaged or ambiguous."""


class CommunicationError(DgcnError, RuntimeError):
    """A collective that failed or passed its deadline."""
