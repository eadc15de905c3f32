"""The error that users see as one line, without a traceback."""


class FedQuadError(Exception):
    """Bad input or a failed run. The message names the cause and, where it can, the fix."""


class Interrupted(FedQuadError):
    """The user, or Flower, stopped the run."""

    def __init__(self) -> None:
        super().__init__("interrupted")


def describe(error: BaseException) -> str:
    """Our own errors are kept whole: one may list files, a line each."""
    if isinstance(error, FedQuadError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
