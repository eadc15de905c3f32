"""The `fedquad` command. A subcommand's module is imported only when it is called."""

import argparse
import atexit
import gc
import logging
import os
import sys
from importlib import import_module

from fedquad_flwr.collector import collector_paused
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.hardware import keep_to_quota
from fedquad_flwr.terminal import log_to, printable

COMMANDS = {
    "train": "train one run, or with -m a sweep",
    "resume": "go on with a run from its checkpoint",
    "report": "turn runs or sweeps into tables, figures and one page",
    "partition": "look at a split and save it",
    "predict": "label images with a trained model",
    "evaluate": "score a finished run again",
    "embed": "write the embeddings of images",
    "search": "find the images of a gallery that are nearest to a query",
    "enrol": "add classes to a model from a few images each",
    "export": "write a model as ONNX",
    "check": "read a site's data and say what is there",
    "server": "set up and run the server of real sites",
    "site": "set up and run a real site",
}


def main(argv: list[str] | None = None) -> int:
    keep_to_quota()  # before NumPy or PyTorch counts the cores
    atexit.register(gc.freeze)  # a last search of PyTorch's objects for garbage takes a second
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="fedquad",
        description="Federated metric learning. `fedquad COMMAND --help` explains a command.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    log_to(logging.StreamHandler())
    try:
        with collector_paused():
            module = import_module(f"fedquad_flwr.cli.{command}")
        return module.main(argv[1:]) or 0
    except BrokenPipeError:  # the reader stopped early, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (FedQuadError, OSError) as error:
        print(printable(f"error: {_in_words(error)}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
