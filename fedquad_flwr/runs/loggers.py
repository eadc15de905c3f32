"""A run's numbers, copied to TensorBoard, MLflow or W&B. Each stays local unless told otherwise."""

import logging
import os
import uuid
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from fedquad_flwr.config.keys import flat
from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError, describe
from fedquad_flwr.files import write_atomically

log = logging.getLogger(__name__)

PROJECT = "fedquad"
Scalars = dict[str, float]
# Their names are the user's, which a logger may not accept, and they tell of single sites.
_NOT_LOGGED = ("sites", "labels", "missing")


class Logger(Protocol):
    """Built from the run's settings, its folder, and the number of rounds that are done."""

    def log(self, round_: int, scalars: Scalars) -> None:
        """A round's numbers, or with names that begin `final/`, those of the summary."""

    def close(self, finished: bool) -> None: ...


class TensorBoard:
    def __init__(self, cfg: Config, folder: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=done + 1)

    def log(self, round_: int, scalars: Scalars) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, round_)

    def close(self, finished: bool) -> None:
        self._writer.close()


class MLflow:
    """Into `mlflow.db` beside the run's folder, unless MLFLOW_TRACKING_URI names another store."""

    def __init__(self, cfg: Config, folder: Path, done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        local = folder.parent / "mlflow.db"
        name, mark = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT, _run_id(folder)
        # A sweep's runs may start together, and only one of them may create the tables.
        with FileLock(folder.parent / ".mlflow.lock"):
            self._client = client = MlflowClient(
                os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local}"
            )
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.fedquad_id = '{mark}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            run = client.create_run(experiment, tags={"fedquad_id": mark}, run_name=folder.name)
            self._id = run.info.run_id
            client.log_batch(self._id, params=[Param(k, str(v)) for k, v in flat(cfg).items()])

    def log(self, round_: int, scalars: Scalars) -> None:
        from mlflow.entities import Metric
        from mlflow.utils.time import get_current_time_millis

        now = get_current_time_millis()
        self._client.log_batch(self._id, [Metric(k, v, now, round_) for k, v in scalars.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "FAILED")


class WandB:
    """Into the run's folder, for `wandb sync`, unless WANDB_MODE is `online`."""

    def __init__(self, cfg: Config, folder: Path, done: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode: Any = os.environ.get("WANDB_MODE") or "offline"
        # By default it would also record the log, the code, the packages and the machine.
        settings = wandb.Settings(
            console="off", silent=True, save_code=False, disable_git=True, x_disable_meta=True,
            x_disable_stats=True, x_save_requirements=False,
        )  # fmt: skip
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT, name=folder.name, dir=folder,
            id=_run_id(folder), resume="allow" if mode == "online" else None, mode=mode,
            config=flat(cfg), settings=settings, reinit="create_new",
        )  # fmt: skip

    def log(self, round_: int, scalars: Scalars) -> None:
        self._run.log(scalars, step=round_)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


# Each name is that of its setting, of its extra, and of the package that it imports.
LOGGERS: dict[str, Callable[[Config, Path, int], Logger]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WandB,
}


def check_installed(cfg: Config) -> None:
    for name in LOGGERS:
        if getattr(cfg, name) and not find_spec(name):
            raise FedQuadError(f'{name}=true needs an extra: pip install ".[{name}]"')


class Loggers:
    """Those that the settings ask for. One that fails during the run is dropped, with a warning."""

    def __init__(self, cfg: Config, folder: Path, done: int) -> None:
        self._open: dict[str, Logger] = {}
        self._finished = False
        for name, kind in LOGGERS.items():
            try:
                if getattr(cfg, name):
                    self._open[name] = kind(cfg, folder.absolute(), done)
            except Exception as error:  # these share no type
                self.close()
                raise FedQuadError(f"{name}=true, but it can't start: {describe(error)}") from error

    def round(self, line: dict[str, Any]) -> None:
        scalars = dict(_scalars({key: line[key] for key in line if key != "round"}))
        self._each(lambda logger: logger.log(line["round"], scalars))

    def final(self, summary: dict[str, Any]) -> None:
        self._each(lambda logger: logger.log(summary["rounds"], dict(_scalars(summary, "final/"))))
        self._finished = True

    def close(self) -> None:
        self._each(lambda logger: logger.close(self._finished))

    def _each(self, action: Callable[[Logger], None]) -> None:
        for name, logger in list(self._open.items()):
            try:
                action(logger)
            except Exception as error:
                log.warning("%s failed, and the run goes on without it: %s", name, describe(error))
                del self._open[name]


def _run_id(folder: Path) -> str:
    """Kept in the folder, so that a resumed run is the same run to MLflow and W&B."""
    path = folder / "logger-id"
    if not path.exists():
        write_atomically(path, uuid.uuid4().hex)
    return uuid.UUID(path.read_text().strip()).hex


def _scalars(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict) and name not in _NOT_LOGGED:
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + name, float(value)
