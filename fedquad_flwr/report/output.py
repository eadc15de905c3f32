"""Writing a report over an earlier one, and over nothing else."""

from pathlib import Path

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically

GENERATOR = b'<meta name="generator" content="FedQuad report">'  # near the top of page.yaml
FIGURES = "report-figures"
RECORD = ".fedquad-report"  # the names of the files that the last report wrote


def write_files(folder: Path, files: dict[str, bytes | str]) -> None:
    """`files` maps names in `folder` to contents. An earlier report's other figures go."""
    record = folder / RECORD
    ours = set(record.read_text().splitlines()) if record.exists() else set()
    for name in files:
        path = folder / name
        if path.exists() and name not in ours and not _is_our_page(path):
            raise FedQuadError(f"{path} isn't from an earlier report: choose another --output")
    (folder / FIGURES).mkdir(parents=True, exist_ok=True)
    for path in list((folder / FIGURES).iterdir()):
        if f"{FIGURES}/{path.name}" in ours:
            path.unlink()
    write_atomically(record, "\n".join(files))
    for name, content in files.items():
        write_atomically(folder / name, content)


def _is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR in file.read(200)
