"""The type of every setting. conf/config.yaml gives and explains the defaults."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

GROUPS = ("method", "data", "partition", "server")  # each is also a folder of options in conf/
METHOD_KEYS = ("name", "terms", "sampler", "mining")  # every method has these


@dataclass
class ColumnsConfig:
    """A manifest's headings, where they aren't the usual ones."""

    path: str | None = None
    label: str | None = None
    site: str | None = None
    split: str | None = None
    group: str | None = None


@dataclass
class DataConfig:
    name: str = "digits"
    path: str | None = None
    size: int | None = None
    channels: int | None = None
    test_fraction: float = 0.2
    cache: str | None = None
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    images: str | None = None  # where a manifest's images are, if not at or under its own folder
    range: list[float] | None = None  # the stored values that become black and white
    rules: int = 2  # the format whose rules read the files: a stored run keeps its own


@dataclass
class PartitionConfig:
    name: str = "dirichlet"
    alpha: float = 0.5
    classes_per_client: int = 2
    path: str | None = None


@dataclass
class ModelConfig:
    backbone: str = "cnn"
    embedding: int = 128
    frozen: bool = False
    bn_momentum: float = 0.3439
    whiten: bool = False
    readout: str = "none"


@dataclass
class LocalConfig:
    epochs: int = 5
    batch_size: int = 128
    lr: float = 0.001
    schedule: str = "constant"
    optimizer: str = "adam"
    momentum: float = 0.9
    weight_decay: float = 1e-5
    batching: str = "pairs"
    augment: str = "none"
    keep_optimizer: bool = False


@dataclass
class ServerConfig:
    name: str = "average"
    lr: float = 1.0
    momentum: float = 0.0
    beta2: float = 0.99
    tau: float = 0.001


@dataclass
class EvalConfig:
    every: int = 5
    full: bool = False
    untrained: bool = True
    local_models: bool = False
    local_only: bool = False
    validation: float = 0.0
    patience: int | None = None
    positive_class: str | None = None
    scores: list[str] = field(default_factory=lambda: ["head", "knn", "probe"])
    calibrate: bool = True
    calibration_share: float | None = None


@dataclass
class RuntimeConfig:
    nodes: int = 1
    threads: int | None = None
    device: str = "auto"
    precision: str = "auto"
    memory: float | None = None
    ray_address: str | None = None


@dataclass
class FaultsConfig:
    dropout: float = 0.0
    quorum: float = 0.5
    round_timeout: float | None = None
    connect_timeout: float = 300.0


@dataclass
class PrivacyConfig:
    min_class_count: int = 0


@dataclass
class Config:
    # A method brings keys of its own (beta, mu, ...), so its file is its schema.
    method: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    local: LocalConfig = field(default_factory=LocalConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    clients: int | None = None
    participation: float = 1.0
    rounds: int = 20
    seed: int = 0
    output: str | None = None
    resume: str | None = None
    tensorboard: bool = False


@dataclass
class Job:
    """One run of a command line."""

    cfg: Config
    overrides: list[str]
    swept: bool = False


T = TypeVar("T")


def from_dict(kind: type[T], values: dict[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`. It interprets nothing, so stored text stays text."""
    types: dict[str, Any] = {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
    return kind(
        **{
            key: from_dict(types[key], value) if is_dataclass(types.get(key)) else value
            for key, value in values.items()
        }
    )
