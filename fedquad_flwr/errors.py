"""The error that users see as one line, without a traceback."""


class FedQuadError(Exception):
    """Bad input or a failed run. The message names the cause and, where it can, the fix."""


class Interrupted(FedQuadError):
    """The user, or Flower, stopped the run."""

    def __init__(self) -> None:
        super().__init__("interrupted")


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, FedQuadError) else f"{type(error).__name__}: {text}"
