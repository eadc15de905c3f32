"""The folder of a model that was made from another: the model, and where it came from."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import replacing_together
from fedquad_flwr.runs.folder import CONFIG, HISTORY, MODEL
from fedquad_flwr.runs.identity import data_id_of

ORIGIN = "origin.json"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedQuadError(f"{folder} exists, and is not an empty folder: choose another name")


def write_folder(folder: Path, model: bytes, run: Path | None) -> None:
    """`run` is the folder of the run that trained the model, if that is known."""
    check_unused(folder)
    origin = {"run": run and str(run.resolve()), "data_id": run and data_id_of(run)}
    with replacing_together(folder, last=(MODEL,)) as staging:
        (staging / ORIGIN).write_text(json.dumps(origin, indent=2) + "\n")
        if run and (run / HISTORY).is_file():  # for model.init
            shutil.copyfile(run / HISTORY, staging / HISTORY)
        (staging / MODEL).write_bytes(model)


def trained_in(folder: Path) -> Path | None:
    """The folder of the run that trained this folder's model, while it has the same data."""
    if (folder / CONFIG).is_file():
        return folder
    with suppress(OSError, ValueError, KeyError, TypeError):
        origin = json.loads((folder / ORIGIN).read_bytes())
        run = Path(origin["run"])
        if (run / CONFIG).is_file() and data_id_of(run) == origin["data_id"]:
            return run
    return None
