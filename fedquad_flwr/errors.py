"""The error that users see as one line, without a traceback."""

from fedquad_flwr.terminal import printable


class FedQuadError(Exception):
    """Bad input or a failed run. The message names the cause and, where it can, the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class CannotResume(FedQuadError):
    """A failure that resuming the run would only repeat."""


class NoRoom(FedQuadError):
    """What would be written is more than the caller allows."""


class Interrupted(FedQuadError):
    """The user, or Flower, stopped the run."""

    def __init__(self) -> None:
        super().__init__("interrupted")


def describe(error: BaseException) -> str:
    """Our own errors are kept whole: one may list files, a line each."""
    if isinstance(error, FedQuadError):
        return str(error)
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())}")
