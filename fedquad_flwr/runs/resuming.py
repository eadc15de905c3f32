"""Whether a stored run can go on, and with which settings. Nothing here changes its folder."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedquad_flwr.config.compose import compose, typed_groups, typed_settings
from fedquad_flwr.config.keys import CIRCUMSTANCES, HARDWARE, LOCATIONS, flat, with_values
from fedquad_flwr.config.schema import GROUPS, Config, Job
from fedquad_flwr.config.unused import refuse_unused, unused
from fedquad_flwr.errors import CannotResume, FedQuadError, Interrupted
from fedquad_flwr.runs.folder import (
    CHECKPOINT,
    CLIENTS,
    METRICS,
    MODEL,
    SUMMARY,
    RunFolder,
    client_file,
    read_header,
)

MAY_CHANGE = CIRCUMSTANCES | LOCATIONS | HARDWARE | {"rounds", "eval.scores"}
# In a checkpoint's notes: the line of a round that is saved but not yet scored, and the rounds
# that were asked for. config.yaml gets those of a finished run's extension only at its end.
UNSCORED, ROUNDS_ASKED = "unscored", "rounds_asked"


def resumed(job: Job) -> Config:
    """The stored settings, with what was typed. Whatever is typed either applies or is refused."""
    path = str(job.cfg.resume)
    folder = RunFolder(path)
    stored = folder.config()
    if job.cfg.output not in (None, path):
        raise FedQuadError("a resumed run stays in its folder: leave `output` out")
    kept, asked, summary = flat(stored), flat(job.cfg), folder.summary()
    typed = _typed(job, kept)
    for key in sorted(typed - MAY_CHANGE, key=lambda key: (not key.endswith(".name"), key)):
        left_open = key in summary.get("filled_in", []) and asked.get(key) is None
        if kept.get(key) != asked.get(key) and not left_open:
            raise FedQuadError(f"{key} is {kept.get(key)} in this run, and cannot change on resume")
    if (
        stored.privacy.epsilon is not None
        and "rounds" in typed
        and asked["rounds"] != stored.rounds
    ):
        raise FedQuadError(f"this run's epsilon was divided among {stored.rounds} rounds, for good")
    header = _header_if_whole(folder.path / CHECKPOINT)
    if header.get("round", 0) > (summary["rounds"] if folder.is_finished() else stored.rounds):
        stored.rounds = header["notes"].get(ROUNDS_ASKED, stored.rounds)
    changes = {key: asked[key] for key in typed & MAY_CHANGE}
    cfg = with_values(stored, changes | {"output": path, "resume": path})
    refuse_unused(set(changes), [unused(cfg)])
    if not has_ended(cfg):
        check_resumable(cfg)
    elif cfg.eval.scores != stored.eval.scores:
        raise FedQuadError("this run is finished and scored: `fedquad evaluate` scores it again")
    return cfg


def has_ended(cfg: Config) -> bool:
    """Whether the run is finished, with no round left to train and no model to make again."""
    folder = RunFolder(str(cfg.output))
    if not cfg.resume or not folder.is_finished():
        return False
    summary, header = folder.summary(), _header_if_whole(folder.path / CHECKPOINT)
    done = summary["rounds"]
    if header and summary["mode"] == "simulation" and not _header_if_whole(folder.path / MODEL):
        return False
    if cfg.rounds <= done:
        return cfg.rounds == done
    if not header:  # then it stopped early, if these are the rounds that it was made with
        return cfg.rounds == folder.config().rounds
    out_of_patience = header["notes"].get("waited", 0) >= (cfg.eval.patience or math.inf)
    return header["round"] == done and out_of_patience


def check_resumable(cfg: Config) -> None:
    """Refuse, by the name of the file, unless all that it takes to go on is whole."""
    folder = RunFolder(str(cfg.output))
    summary, header = folder.summary(), folder.checkpoint_header()
    done = header.get("round", 0)
    if folder.is_finished() or folder.has(MODEL):
        # A simulation gives the same scores again. A damaged file is left for its owner to delete.
        if "status" not in summary and (folder.has(SUMMARY) or "split" not in folder.population()):
            raise CannotResume(f"{folder.path / SUMMARY} is missing or damaged")
        if done < summary.get("rounds", 0):
            raise CannotResume(
                f"{folder.path / CHECKPOINT} is {'out of date' if header else 'missing'}, so "
                "this run cannot go on: train anew into another folder"
            )
    if cfg.privacy.epsilon is not None and _has_released_more(folder, header):
        raise CannotResume(
            f"{folder.path / CHECKPOINT} is {'out of date' if header else 'missing'}, so going on "
            "would spend this run's epsilon again"
        )
    if cfg.rounds < done:
        raise FedQuadError(f"rounds={cfg.rounds}, but {done} are done")
    for _ in folder.read_rounds(done - (UNSCORED in header.get("notes", {}))):
        pass
    for client, version in header.get("clients", {}).items():
        read_header(client_file(folder.path / CLIENTS, client, version))


def what_is_left(cfg: Config, error: BaseException) -> str:
    """A sentence to follow the error of a failed run."""
    folder = RunFolder(str(cfg.output))
    if folder.is_finished():
        return f"The finished run in {cfg.output} keeps its model and scores."
    has_begun = isinstance(error, Interrupted) or folder.has(CHECKPOINT)
    if has_begun and not isinstance(error, CannotResume):
        return f"The run in {cfg.output} can be resumed."
    return f"(output: {cfg.output})"


def _has_released_more(folder: RunFolder, header: dict[str, Any]) -> bool:
    """Whether a private run's other files tell of sums that its checkpoint lacks."""
    stored = header.get("notes", {}).get("privacy", {}).get("sent", {})
    noted = (folder.summary().get("privacy") or {}).get("sums", {})
    lines = (folder.path / METRICS).read_bytes().count(b"\n") if folder.has(METRICS) else 0
    in_summary = any(each["count"] > stored.get(name, 0) for name, each in noted.items())
    return in_summary or lines > header.get("round", 0) + bool(header)


def _typed(job: Job, stored: dict[str, Any]) -> set[str]:
    """The keys that the overrides speak of. A group stands for its name."""
    groups, settings = typed_groups(job.overrides), typed_settings(job.overrides)
    asked = flat(job.cfg)
    keys = settings | {f"{group}.name" for group in groups.intersection(GROUPS)}
    if others := groups.difference(GROUPS):  # such as an experiment, which may set anything
        rest = [each for each in job.overrides if not typed_groups([each]) & others]
        without = flat(compose([*rest, "resume=."]))
        keys |= {key for key in asked.keys() | without.keys() if asked.get(key) != without.get(key)}
    # `~method.terms.NAME` speaks of all that is under it.
    return keys | {key for key in stored if key.startswith(tuple(f"{each}." for each in settings))}


def _header_if_whole(path: Path) -> dict[str, Any]:
    with suppress(CannotResume):
        return read_header(path)
    return {}
