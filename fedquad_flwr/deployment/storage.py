"""A real site's own files: the final model of each run, and the client's state between rounds."""

import logging
import re
import secrets
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save

from fedquad_flwr.files import numbered, write_atomically
from fedquad_flwr.tensors import Tensors

log = logging.getLogger(__name__)

RUN_ID = "run-id"


class SiteStorage:
    """`run` tells one run, resumed or not, from every other."""

    def __init__(self, output: Path) -> None:
        self.output = output

    def put_state(self, run: str, state: Tensors) -> int:
        """Returns a ticket for it."""
        ticket = secrets.randbits(63)
        write_atomically(self._states(run) / f"{ticket}.safetensors", save(state))
        return ticket

    def get_state(self, run: str, ticket: int) -> Tensors | None:
        """The server only sends a ticket that it has checkpointed, so the other states can go."""
        path = self._states(run) / f"{ticket}.safetensors"
        try:
            state = load(path.read_bytes())
        except (FileNotFoundError, SafetensorError):
            log.warning("%s is missing or damaged: training goes on without it", path)
            return None
        for other in set(path.parent.iterdir()) - {path}:
            other.unlink()
        return state

    def put_model(
        self, run: str, name: str, content: bytes | None, file: str | None = None
    ) -> None:
        """A resumed run replaces its own model. Another run of that name gets NAME_2, and so on.

        Without `content`, the run no longer has such a model.
        """
        from fedquad_flwr.runs.folder import MODEL  # loads YAML, which no other message needs

        self.output.mkdir(parents=True, exist_ok=True)
        with FileLock(self.output / ".lock"):  # sites on one machine may share `output`
            folder = next(f for f in numbered(self.output, _plain(name)) if _is_for(run, f))
            folder.mkdir(exist_ok=True)
            write_atomically(folder / RUN_ID, run)
            if content is None:
                (folder / (file or MODEL)).unlink(missing_ok=True)
                return
            write_atomically(folder / (file or MODEL), content)
        log.info("The final model is in %s", folder / (file or ""))

    def model_folders(self) -> dict[str, Path]:
        """Where each run's final model is, by the run."""
        return {marker.read_text(): marker.parent for marker in self.output.glob(f"*/{RUN_ID}")}

    def _states(self, run: str) -> Path:
        folder = self.output / ".state" / _plain(run)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder


def _is_for(run: str, folder: Path) -> bool:
    marker = folder / RUN_ID
    return not folder.exists() or (marker.is_file() and marker.read_text() == run)


def _plain(name: str) -> str:
    """The server's text, as the name of one visible folder."""
    return re.sub(r"^\.|[^\w.,=-]", "_", name).encode()[:200].decode(errors="ignore") or "run"
