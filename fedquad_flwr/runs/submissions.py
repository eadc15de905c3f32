"""The runs that `fedquad server` has taken on and that have not ended, as one file each.

A file that outlives its SuperLink is a run that was cut off, and the server goes on with it.
"""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fedquad_flwr.config.compose import anchor_paths, compose
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.files import write_atomically
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import place_run

VARIABLE = "FEDQUAD_SUBMISSIONS"  # tells the ServerApp their folder


@dataclass(frozen=True)
class Submission:
    """A run at real sites, as it was asked for."""

    overrides: list[str]
    directory: str  # where its relative paths start
    output: str | None = None  # its folder, once it has one

    def named_folder(self) -> str | None:
        """The run's folder, if the overrides name one. Overrides that can't be read are refused."""
        cfg = self._job().cfg
        return cfg.resume or cfg.output

    def place(self) -> Config:
        """The settings with which to begin, or to go on if the run has begun before."""
        job = self._job()
        if self.output and not job.cfg.resume:
            if RunFolder(self.output).is_free():
                job = replace(job, cfg=replace(job.cfg, output=self.output))
            else:  # the folder's name is set afterwards, so that Hydra never reads it
                job = Job(replace(compose(["resume=."]), resume=self.output), [])
        return place_run(job, Path(self.directory) / "outputs")

    def _job(self) -> Job:
        # The default data set's shape is no guide to the sites' images.
        chosen = any(each.startswith("data=") for each in self.overrides)
        cfg = compose(self.overrides if chosen else ["data=custom", *self.overrides], relative=True)
        return Job(anchor_paths(cfg, Path(self.directory)), self.overrides)


class Submissions:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        return [path.stem for path in self.folder.glob("*.json")]

    def get(self, name: str) -> Submission | None:
        try:
            return Submission(**json.loads((self.folder / f"{name}.json").read_bytes()))
        except FileNotFoundError:
            return None

    def put(self, name: str, submission: Submission) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"{name}.json", json.dumps(asdict(submission)))

    def cancel(self, name: str) -> None:
        if self.get(name):
            (self.folder / f"{name}.cancelled").touch()

    def is_cancelled(self, name: str) -> bool:
        return (self.folder / f"{name}.cancelled").exists()

    def forget(self, name: str) -> None:
        for suffix in ("json", "cancelled"):
            (self.folder / f"{name}.{suffix}").unlink(missing_ok=True)


def place_submitted(name: str, overrides: list[str]) -> Config:
    """For the ServerApp: the settings of the submission `name`, or else of these overrides.

    Under `fedquad server` the run's folder is noted, so that it can go on after a restart.
    """
    asked = Submission(overrides, str(Path.cwd()))
    if VARIABLE not in os.environ:
        return asked.place()
    submissions = Submissions(Path(os.environ[VARIABLE]))
    asked = submissions.get(name) or asked
    cfg = asked.place()
    submissions.put(name, replace(asked, output=cfg.output))
    return cfg
