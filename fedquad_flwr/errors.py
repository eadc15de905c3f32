"""The error that users see as one line, without a traceback."""


class FedQuadError(Exception):
    """Bad input or a failed run. The message names the cause and, where it can, the fix."""
