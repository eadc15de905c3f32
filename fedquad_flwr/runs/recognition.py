"""Which stored run of a sweep's folder, if any, is the one that a job asks for."""

from collections import defaultdict
from pathlib import Path

from fedquad_flwr.config.compose import typed_settings
from fedquad_flwr.config.keys import CIRCUMSTANCES, FILLED_IN, LOCATIONS, flat
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.config.unused import unused
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.data.splits.partition_file import owners_digest
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs.earlier_file import earlier_history
from fedquad_flwr.runs.folder import CHECKPOINT, CONFIG, MODEL, RunFolder
from fedquad_flwr.runs.identity import data_id_of, simulated_data_id

# Runs that differ in these may yet be the same run.
_LOOKED_INTO = LOCATIONS | FILLED_IN | {"data.rules", "eval.calibrate"}


def settings_key(cfg: Config, leave_out: set[str] | None = None) -> str:
    """Equal for two configurations that differ in nothing that bears on a result."""
    left_out = CIRCUMSTANCES | unused(cfg).keys() | (leave_out or set())
    kept = sorted((key, value) for key, value in flat(cfg).items() if key not in left_out)
    # A method's settings have no type, and 1 is the same weight as 1.0.
    return repr([(k, int(v) if isinstance(v, float) and v.is_integer() else v) for k, v in kept])


class StoredRuns:
    def __init__(self, root: Path) -> None:
        self._alike: dict[str, list[tuple[RunFolder, Config]]] = defaultdict(list)
        self._datasets: dict[str, Dataset] = {}
        for path in sorted(root.glob("*/" + CONFIG)):
            folder = RunFolder(path.parent)
            try:
                cfg = folder.config()
            except FedQuadError:
                if folder.is_free():  # a release that checked later stored an impossible setting
                    continue
                raise
            self._alike[settings_key(cfg, _LOOKED_INTO)].append((folder, cfg))

    def find(self, job: Job) -> tuple[RunFolder, Config] | None:
        """The folder, and the settings that it holds."""
        asked, alike = flat(job.cfg), self._alike.get(settings_key(job.cfg, _LOOKED_INTO), [])
        # Of runs on copies of one data set, the one at the job's own paths comes first.
        alike = sorted(alike, key=lambda run: any(flat(run[1])[k] != asked[k] for k in LOCATIONS))
        return next((run for run in alike if self._is_same(job, *run)), None)

    def _is_same(self, job: Job, folder: RunFolder, stored: Config) -> bool:
        cfg, asked, kept = job.cfg, flat(job.cfg), flat(stored)
        # A setting that is left open matches only a run in which it was left open too.
        chosen = folder.summary().get("filled_in", [])
        left_open = {key for key in chosen if asked.get(key) in (None, "auto", "mps")}
        if any(asked[key] != kept[key] for key in FILLED_IN - left_open):
            return False
        if not (folder.has(CHECKPOINT) or folder.has(MODEL) or folder.is_finished()):
            return all(asked[key] == kept[key] for key in _LOOKED_INTO - FILLED_IN)
        # Format 1 didn't calibrate. Its runs count where calibrating would hold no image out.
        uncalibrated = stored.data.rules == 1 and cfg.eval.calibrate > stored.eval.calibrate
        if uncalibrated and "eval.calibrate" in typed_settings(job.overrides):
            return False
        if cfg.eval.calibrate != stored.eval.calibrate and not uncalibrated:
            return False
        if not (cfg.data.path or stored.data.path or cfg.partition.name == "saved"):
            return True  # a published data set never changes, and keeps all its training images
        if data_id_of(folder.path) != simulated_data_id(cfg, self._dataset(cfg)):
            return False
        return not uncalibrated or self._has_same_split(cfg, folder)

    def _has_same_split(self, cfg: Config, folder: RunFolder) -> bool:
        owners = split_clients(cfg, self._dataset(cfg)).owners
        return folder.population().get("split") == owners_digest(owners)

    def _dataset(self, cfg: Config) -> Dataset:
        if (key := repr((cfg.data, cfg.model.init))) not in self._datasets:
            self._datasets[key] = load_dataset(cfg.data, history=earlier_history(cfg))
        return self._datasets[key]
