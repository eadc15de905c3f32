"""From a command line's jobs to runs with folders: new ones, resumed ones and sweeps."""

import hashlib
import re
from dataclasses import asdict, replace
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedquad_flwr.config.schema import Config, Job, from_dict
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import numbered
from fedquad_flwr.runs.folder import CONFIG, RunFolder, new_folder

# Where and how patiently a run is carried out. None of these changes what it is.
_CIRCUMSTANCES = {
    *("output", "resume", "tensorboard", "data.cache", "runtime.nodes", "runtime.ray_address"),
    *("faults.quorum", "faults.round_timeout", "faults.connect_timeout"),
}
_SETTLED = {"clients", "eval.calibration_share"}
_FILLED_IN = _SETTLED | {"runtime.threads", "runtime.device", "runtime.precision"}
_MAY_CHANGE = _CIRCUMSTANCES | (_FILLED_IN - _SETTLED) | {"rounds", "data.path", "data.images"}


def place_run(job: Job, outputs: Path) -> Config:
    """The job's settings with `output` set, or those of the run that it resumes."""
    cfg = _resumed(job) if job.cfg.resume else job.cfg
    _check_extras(cfg)
    if cfg.resume:
        return cfg
    if cfg.output is None:
        return replace(cfg, output=str(new_folder(outputs, _safe(cfg.method["name"]))))
    RunFolder(cfg.output).check_free()
    return cfg


def place_sweep(jobs: list[Job], outputs: Path) -> tuple[Path, list[Config]]:
    """The sweep's folder and its runs. One that is already there comes back as a resumed one."""
    if any(job.cfg.resume for job in jobs):
        raise FedQuadError("a sweep takes no `resume`: to go on, run it again with its `output`")
    if len({job.cfg.output for job in jobs}) > 1:
        raise FedQuadError("a sweep has one `output`: the folder that gets a sub-folder per run")
    for job in jobs:
        _check_extras(job.cfg)
    if jobs[0].cfg.output:
        root = Path(jobs[0].cfg.output)
    else:  # named for its runs, so that the same command finds them again
        root = outputs / f"sweep_{_digest([_flat(job.cfg) for job in jobs])}"
    if (root / CONFIG).exists():
        raise FedQuadError(f"output={root} holds a single run: choose another folder for a sweep")
    stored = {
        path.parent: _flat(RunFolder(path.parent).config()) for path in root.glob("*/" + CONFIG)
    }
    chosen = {path: RunFolder(path).summary().get("filled_in", []) for path in stored}
    common = set.intersection(*(set(job.overrides) for job in jobs))
    runs: dict[Path, Config] = {}
    for job in jobs:
        asked = _flat(job.cfg)
        same = (path for path, kept in stored.items() if _same(asked, kept, chosen.get(path, [])))
        if path := next(same, None):
            if path not in runs:
                kept = stored[path] | {key: asked[key] for key in _CIRCUMSTANCES}
                runs[path] = replace(_nested(kept), output=str(path), resume=str(path))
            continue
        name = _safe(",".join(each for each in job.overrides if each not in common) or "run")
        path = next(each for each in numbered(root, name) if each not in stored)
        stored[path], runs[path] = asked, replace(job.cfg, output=str(path))
    return root, list(runs.values())


def is_finished(cfg: Config) -> bool:
    folder = RunFolder(str(cfg.output))
    done = bool(cfg.resume) and folder.summary().get("status") == "finished"
    sites = folder.summary().get("sites", {}).values()
    done &= all(site.get("has_model", True) for site in sites)
    return done and folder.config().rounds == cfg.rounds


def _resumed(job: Job) -> Config:
    path = str(job.cfg.resume)
    kept, asked = _flat(RunFolder(path).config()), _flat(job.cfg)
    if job.cfg.output not in (None, path):
        raise FedQuadError("a resumed run stays in its folder: leave `output` out")
    given = {override.partition("=")[0].lstrip("+~") for override in job.overrides}
    for key, value in asked.items():
        if key in given & _MAY_CHANGE:
            kept[key] = value
        elif kept.get(key) != value and (
            key in given or (key.endswith(".name") and key[:-5] in given)
        ):
            raise FedQuadError(f"{key} is {kept.get(key)} in this run, and cannot change on resume")
    return replace(_nested(kept), output=path, resume=path)


def _same(asked: dict[str, Any], kept: dict[str, Any], chosen: list[str]) -> bool:
    """A setting that is left open matches only a run in which it was left open too."""
    left_open = {key for key in chosen if asked.get(key) in (None, "auto")}
    keys = (asked.keys() | kept.keys()) - _CIRCUMSTANCES - left_open
    return all(asked.get(key) == kept.get(key) for key in keys)


def filled_in(asked: Config, settled: Config) -> list[str]:
    """The settings that a run chose for itself."""
    before, after = _flat(asked), _flat(settled)
    return sorted(key for key in _FILLED_IN if before[key] != after[key])


def _flat(cfg: Config) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for group, value in asdict(cfg).items():
        is_group = isinstance(value, dict)
        flat |= {f"{group}.{key}": value[key] for key in value} if is_group else {group: value}
    return flat


def _nested(flat: dict[str, Any]) -> Config:
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".", 1)
        reduce(lambda node, group: node.setdefault(group, {}), groups, values)[name] = value
    return from_dict(Config, values)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _safe(name: str) -> str:
    return re.sub(r"[^\w.,=-]+", "_", name, flags=re.ASCII).strip("._")[:150]


def _check_extras(cfg: Config) -> None:
    if cfg.tensorboard and not find_spec("tensorboard"):
        raise FedQuadError('tensorboard=true needs an extra: pip install ".[tensorboard]"')
