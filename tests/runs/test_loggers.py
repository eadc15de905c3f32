"""MLflow and W&B, with their own libraries and no network."""

import json

import pytest

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs import loggers

QUICK = ("method=fedavg", "eval.scores=[head]")


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch, tmp_path):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "WANDB_MODE", "WANDB_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def test_mlflow_has_one_run_across_a_resume(drive, tmp_path):
    run = drive(*QUICK, "mlflow=true")
    drive(f"resume={run.path}", "rounds=3")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [logged] = client.search_runs([client.get_experiment_by_name("fedquad").experiment_id])
    losses = client.get_metric_history(logged.info.run_id, "loss")
    assert [(m.step, m.value) for m in losses] == [(x["round"], x["loss"]) for x in run.lines]
    assert len(losses) == 3 and logged.info.status == "FINISHED"
    assert logged.data.metrics["final/accuracy/head"] == run.summary["accuracy"]["head"]
    assert logged.data.params["method.name"] == "fedavg"


def test_wandb_is_offline_and_records_only_settings_and_numbers(drive):
    run = drive(*QUICK, "wandb=true")
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    [path] = run.path.glob("wandb/offline-run-*/*.wandb")
    # A header of 7 bytes, then records: a checksum of 4 bytes, a length of 2, a type, the content.
    content, at, records = path.read_bytes(), 7, []
    while at < len(content):
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        records.append(Record.FromString(content[at + 7 : at + 7 + size]))
        at += 7 + size
    items = [item for each in records for item in each.history.item]
    by_name = [(item.key or "/".join(item.nested_key), item.value_json) for item in items]
    losses = [json.loads(value) for name, value in by_name if name == "loss"]
    assert losses == [line["loss"] for line in run.lines]
    assert json.loads(dict(by_name)["final/accuracy/head"]) == run.summary["accuracy"]["head"]
    assert any(item.key == "method.name" for each in records for item in each.run.config.update)
    kinds = {each.WhichOneof("record_type") for each in records}
    assert not kinds & {"output", "output_raw", "stats", "artifact"}


def test_a_logger_that_fails_later_is_dropped_and_at_the_start_is_refused(drive, monkeypatch, said):
    def fail(*_):
        raise ConnectionError("the store is away")

    monkeypatch.setattr(loggers.TensorBoard, "log", fail)
    assert drive(*QUICK, "tensorboard=true").summary["status"] == "finished"
    assert said.text.count("the store is away") == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://store")
    with pytest.raises(FedQuadError, match="mlflow=true, but it can't start"):
        drive(*QUICK, "mlflow=true")
    monkeypatch.setattr(loggers, "find_spec", lambda name: None)
    with pytest.raises(FedQuadError, match=r"pip install \"\.\[wandb\]\""):
        drive(*QUICK, "wandb=true")
