"""From a command line's jobs to runs with folders: new ones, resumed ones and sweeps."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from fedquad_flwr.config.keys import CIRCUMSTANCES, LOCATIONS, flat, with_values
from fedquad_flwr.config.migrate import settings_of_format_1
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.data.splits.partition_file import with_saved_rules
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import numbered
from fedquad_flwr.runs.earlier_file import with_earlier_model
from fedquad_flwr.runs.folder import CONFIG, RunFolder, new_folder
from fedquad_flwr.runs.preflight import preflight
from fedquad_flwr.runs.recognition import StoredRuns, settings_key
from fedquad_flwr.runs.resuming import has_ended, resumed


def place_run(job: Job, outputs: Path) -> Config:
    """The job's settings with `output` set, or those of the run that it resumes."""
    cfg = resumed(job) if job.cfg.resume else with_saved_rules(with_earlier_model(job))
    preflight(replace(job, cfg=cfg))
    if cfg.resume:
        return cfg
    if cfg.output is None:
        return replace(cfg, output=str(new_folder(outputs, _safe(cfg.method["name"]))))
    RunFolder(cfg.output).check_free()
    return cfg


def place_sweep(jobs: list[Job], outputs: Path) -> tuple[Path, list[Config]]:
    """The sweep's folder and its runs, each once."""
    if len({job.cfg.output for job in jobs}) > 1:
        raise FedQuadError("a sweep has one `output`: the folder that gets a sub-folder per run")
    if jobs[0].cfg.output:
        root = Path(jobs[0].cfg.output)
    else:  # named for its runs, so that the same command finds them again
        root = outputs / f"sweep_{digest([settings_of_format_1(job.cfg) for job in jobs])}"
    common = set.intersection(*(set(job.overrides) for job in jobs))
    return root, list({cfg.output: cfg for cfg in place_in(root, jobs, common)}.values())


def place_in(root: Path, jobs: list[Job], common: set[str]) -> list[Config]:
    """A run under `root` for each job. One that is already there comes back as a resumed one.

    A new run's folder is named for its overrides, without the `common` ones.
    """
    if any(job.cfg.resume for job in jobs):
        raise FedQuadError("a sweep takes no `resume`: to go on, run it again with its `output`")
    if (root / CONFIG).exists():
        raise FedQuadError(f"output={root} holds a single run: choose another folder for a sweep")
    jobs = [replace(job, cfg=with_saved_rules(with_earlier_model(job))) for job in jobs]
    for job in jobs:
        preflight(job)
    stored, taken = StoredRuns(root), {path.parent for path in root.glob("*/*")}
    common = set(map(str.lower, common))  # Optuna writes `false` as `False`
    runs: dict[str, Config] = {}
    keys = [settings_key(job.cfg) for job in jobs]
    for job, key in zip(jobs, keys, strict=True):
        if key in runs:
            continue
        if found := stored.find(job):
            (folder, kept), asked = found, flat(job.cfg)
            given = {name: asked[name] for name in CIRCUMSTANCES | LOCATIONS}
            place = dict.fromkeys(("output", "resume"), str(folder.path))
            runs[key] = with_values(kept, given | place)
        else:
            own = (each for each in job.overrides if each.lower() not in common)
            name = _safe(",".join(own) or "run")
            taken.add(path := next(each for each in numbered(root, name) if each not in taken))
            runs[key] = replace(job.cfg, output=str(path))
    return [runs[key] for key in keys]


def is_finished(cfg: Config) -> bool:
    """Whether nothing is left to do, not even to bring the model to a site."""
    sites = RunFolder(str(cfg.output)).summary().get("sites", {}).values()
    return has_ended(cfg) and all(site.get("has_model", True) for site in sites)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _safe(name: str) -> str:
    return re.sub(r"[^\w.,=-]+", "_", name, flags=re.ASCII).strip("._")[:150]
