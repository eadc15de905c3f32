"""Every setting, as `key: Annotated[type, rule, "meaning"] = default`.

Hydra takes the types and defaults from here, `Section.check` the rules, and `fedquad train --help`
all four. A file under conf/ holds only what it changes.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, TypeVar

from fedquad_flwr.config import private
from fedquad_flwr.config.limits import HUGE, MAX_CHANNELS, MAX_CLIENTS, MAX_SIZE, MIN_SIZE
from fedquad_flwr.config.rules import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    OnlyFor,
    Rule,
    between,
    check_value,
    number,
    one_of,
)
from fedquad_flwr.config.stages import check_stages, stages_of
from fedquad_flwr.errors import FedQuadError

GROUPS = ("method", "data", "partition", "server")  # each is also a folder of options in conf/
METHOD_KEYS = ("name", "terms", "sampler", "mining")  # every method has these

_HEADING = Rule("a column's heading, or none", lambda text: bool(text.strip()))
_LEVEL = between(-2 * HUGE, 2 * HUGE)
RANGE = Rule(
    "two numbers as [LOW,HIGH], the first below the second",
    lambda values: len(values) == 2 and all(map(_LEVEL.allows, values)) and values[0] < values[1],
)
_UNSAVED = ("dirichlet", "pooled", "iid", "classes", "quantity", "sites")
_PARTITION = one_of(*_UNSAVED, "saved")
_ALPHA = number("above 0 (inf is IID)", lambda x: x >= 1e-100)
_BACKBONE = Rule(
    "cnn, cnn_gn, resnet18, resnet18_gn, scattering, timm/NAME or your own as MODULE.CLASS",
    lambda name: bool(
        re.fullmatch(r"(cnn|resnet18)(_gn)?|scattering|timm/[\w.-]+|\w+(\.\w+)+", name)
    ),
)
_LAYER_GROUPS = Rule(
    "lists of layers under `local` and `frozen`",
    lambda groups: (
        isinstance(groups, dict)
        and groups.keys() <= {"local", "frozen"}
        and all(type(each) is list and set(map(type, each)) <= {str} for each in groups.values())
    ),
)
_SCORES = Rule(
    "a list of some of head, knn, probe",
    lambda names: all(name in ("head", "knn", "probe") for name in names),
)


@dataclass
class Section:
    """A part's settings. A rule doesn't apply to None, which leaves a setting open."""

    def check(self, prefix: str = "") -> None:
        """Refuse the first value that breaks its rule, or that conflicts with another.

        `prefix` is the section's place in the keys that the error names, such as "data.".
        """
        for each in fields(self):
            if isinstance(value := getattr(self, each.name), Section):
                value.check(f"{prefix}{each.name}.")
            elif value is not None:
                check_value(prefix + each.name, each.type, value)
        for conflict in self.conflicts():
            raise FedQuadError(conflict)

    def conflicts(self) -> Iterator[str]:
        """An error message for each pair of values that can't go together."""
        yield from ()


class MethodKeys:
    """A method brings keys of its own, so its settings are a dict. These are the ones we know."""

    name: Annotated[str, Rule("text", lambda name: isinstance(name, str)), "its label in reports"]
    sampler: Annotated[
        str, one_of("batch", "offline"), "partners come from the batch, or a pass for each role"
    ] = "batch"
    mining: Annotated[str, one_of("random", "semihard", "hard"), "choice of negatives"] = "random"
    parameters: Annotated[dict[str, list[str]], _LAYER_GROUPS, "the layers that aren't shared"]
    stages: Annotated[dict[str, Any], "the parts of a client's training, in order"]
    beta: Annotated[float, NOT_NEGATIVE, "the weight of the term beside cross-entropy"]
    mu: Annotated[float, NOT_NEGATIVE, "the weight of the term against drift"]
    m1: Annotated[float, NOT_NEGATIVE, "the margin to the first negative"]
    m2: Annotated[float, NOT_NEGATIVE, "the margin to the second"]
    distance: Annotated[str, one_of("euclidean", "squared"), "between embeddings"]
    temperature: Annotated[float, POSITIVE, "of a contrastive term"]
    threshold: Annotated[float, between(-1, 1), "the similarity above which FedRCL penalises"]
    first_visit: Annotated[str, one_of("untrained", "none"), "a new client's previous model"]


@dataclass
class ColumnsConfig(Section):
    """A manifest's headings, where they aren't the usual ones."""

    path: Annotated[str | None, _HEADING, "where a manifest names the images"] = None
    label: Annotated[str | None, _HEADING, "their classes"] = None
    site: Annotated[str | None, _HEADING, "their sites"] = None
    split: Annotated[str | None, _HEADING, "whether they are for training or testing"] = None
    group: Annotated[str | None, _HEADING, "what keeps them together, such as a patient"] = None


@dataclass
class DataConfig(Section):
    name: Annotated[str, "chosen by data=NAME"] = "digits"
    path: Annotated[str | None, "class folders, a manifest, an .npz or an official archive"] = None
    size: Annotated[int | None, between(MIN_SIZE, MAX_SIZE), "a side; null: by the data"] = None
    channels: Annotated[int | None, between(1, MAX_CHANNELS), "null: the data's"] = None
    test_fraction: Annotated[float, BELOW_ONE, "held out where the data has no test set"] = 0.2
    unseen_classes: Annotated[
        float, BELOW_ONE, "the share of the classes, the last by name, kept for retrieval scores"
    ] = 0.0
    labelled: Annotated[
        float, between(0, 1), "in simulation, the share of training images that keep their label"
    ] = 1.0
    unlabelled: Annotated[bool, "train on images without a label too; set by the method"] = False
    test_sites: Annotated[list[str], "sites that are only tested on, as [NAME,NAME]"] = field(
        default_factory=list
    )
    cache: Annotated[str | None, "the folder for decoded images; null: the user's cache"] = None
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    images: Annotated[str | None, "a manifest's images; null: at or under its own folder"] = None
    labels: Annotated[
        str, one_of("auto", "one", "several", "words"), "an image has; words: parted by spaces"
    ] = "auto"
    range: Annotated[list[float] | None, RANGE, "the values that become black and white"] = None
    windows: Annotated[
        bool | None, "show a DICOM by its own window; null: unless data.range is set"
    ] = None
    private: Annotated[
        bool, "read and hold out each image regardless of the others; set by privacy.epsilon"
    ] = False
    rules: Annotated[int, between(1, 2), "how files are read; a run of FedQuad 0.2 keeps 1"] = 2

    @property
    def own_windows(self) -> bool:
        return self.range is None if self.windows is None else self.windows

    def conflicts(self) -> Iterator[str]:
        if self.rules == 1 and self.private:
            yield "privacy.epsilon can't be set under data.rules=1"
        if self.rules == 1 and self.range:
            yield "data.range can't be set under data.rules=1, which scales by type"
        if self.rules == 1 and self.labels in ("several", "words"):
            yield f"data.labels={self.labels} can't be set under data.rules=1"
        if self.rules == 1 and self.unseen_classes:
            yield "data.unseen_classes can't be set under data.rules=1"
        if self.rules == 1 and self.unlabelled:
            yield "data.unlabelled can't be set under data.rules=1"
        if self.rules == 1 and self.test_sites:
            yield "data.test_sites can't be set under data.rules=1"


def check_shape(size: int, channels: int) -> None:
    """For a shape that a model file gives."""
    DataConfig(size=size, channels=channels).check("data.")


@dataclass
class PartitionConfig(Section):
    name: Annotated[str, _PARTITION, "chosen by partition=NAME"] = "dirichlet"
    alpha: Annotated[
        float, _ALPHA, OnlyFor("dirichlet", "pooled", "quantity"), "the smaller, the more skewed"
    ] = 0.5
    classes_per_client: Annotated[int, POSITIVE, OnlyFor("classes"), "that a client holds"] = 2
    path: Annotated[str | None, OnlyFor("saved"), "a file of `fedquad partition`"] = None
    feature_skew: Annotated[
        float, between(0, 1), OnlyFor(*_UNSAVED), "how much the clients' cameras differ"
    ] = 0.0
    label_noise: Annotated[
        float, between(0, 1), OnlyFor(*_UNSAVED), "the chance that a training label is wrong"
    ] = 0.0
    noisy_clients: Annotated[
        float, SHARE, OnlyFor(*_UNSAVED), "the share of the clients that have that label noise"
    ] = 1.0

    def conflicts(self) -> Iterator[str]:
        if self.name == "saved" and not self.path:
            yield "partition=saved needs partition.path, as `fedquad partition` prints it"


@dataclass
class ModelConfig(Section):
    backbone: Annotated[str, _BACKBONE, "the network under the embedding"] = "cnn"
    weights: Annotated[str | None, "a local file of the pretrained weights; null: download"] = None
    embedding: Annotated[
        int | None, between(0, 8192), "its length; null: the backbone's; 0: no layer of its own"
    ] = 128
    unit_length: Annotated[bool, "scale features and embeddings to length 1"] = False
    init: Annotated[str | None, "an earlier run or model file to start from"] = None
    init_id: Annotated[str | None, "a digest of that model, which the run fills in"] = None
    frozen: Annotated[bool, "leave the backbone untrained"] = False
    tuned_blocks: Annotated[int, between(0, 100), "train only a transformer's last blocks"] = 0
    bn_momentum: Annotated[float, SHARE, "per step; the paper's 4 passes give 1 - 0.9^4"] = 0.3439
    whiten: Annotated[bool, "start from a first layer that whitens the clients' patches"] = False
    readout: Annotated[
        str,
        one_of("none", "head", "plain", "mirrored"),
        "end with a classifier solved from sums; head keeps the embedding",
    ] = "none"
    own_heads: Annotated[bool, "a site keeps a head of its own if that validates better"] = False

    def conflicts(self) -> Iterator[str]:
        if self.whiten and (self.backbone not in ("cnn", "cnn_gn") or self.frozen):
            yield "model.whiten=true needs model.backbone=cnn and model.frozen=false"
        if self.embedding == 0 and self.readout != "none":
            yield "model.embedding=0 needs model.readout=none"
        if self.backbone == "scattering" and not self.frozen:
            yield "model.backbone=scattering has nothing to train: set model.frozen=true"
        if self.unit_length and self.readout in ("plain", "mirrored"):
            yield f"model.readout={self.readout} needs model.unit_length=false"
        for key in ("weights", "tuned_blocks"):
            if getattr(self, key) and not (self.backbone.startswith("timm/") or self.init):
                yield f"model.{key} needs a pretrained backbone, as in method=fedquad_pretrained"


@dataclass
class LocalConfig(Section):
    epochs: Annotated[int, between(1, 100_000), "of a client in each round"] = 5
    batch_size: Annotated[int, between(1, 65_536), "images in a step"] = 128
    lr: Annotated[float, POSITIVE, "the clients' learning rate"] = 0.001
    schedule: Annotated[str, one_of("constant", "decay"), "decay starts half way"] = "constant"
    optimizer: Annotated[str, one_of("adam", "sgd"), "of the clients"] = "adam"
    momentum: Annotated[float, BELOW_ONE, "Adam's first moment, or SGD's momentum"] = 0.9
    weight_decay: Annotated[float, NOT_NEGATIVE, "the L2 penalty"] = 1e-5
    batching: Annotated[str, one_of("pairs", "shuffle"), "a pair is of one class"] = "pairs"
    augment: Annotated[
        str, one_of("none", "flip", "flip_crop", "strong", "simclr"), "of training images"
    ] = "none"
    keep_optimizer: Annotated[bool, "a client keeps its optimiser's state between rounds"] = False


@dataclass
class ServerConfig(Section):
    name: Annotated[str, one_of("average", "momentum", "adam"), "chosen by server=NAME"] = "average"
    lr: Annotated[float, POSITIVE, "the server's learning rate"] = 1.0
    momentum: Annotated[float, BELOW_ONE, OnlyFor("momentum", "adam"), "of its step"] = 0.0
    beta2: Annotated[float, BELOW_ONE, OnlyFor("adam"), "the second moment's decay"] = 0.99
    tau: Annotated[float, POSITIVE, OnlyFor("adam"), "added to the step's denominator"] = 0.001


@dataclass
class EvalConfig(Section):
    every: Annotated[int, NOT_NEGATIVE, "rounds between evaluations; 0: the last alone"] = 5
    full: Annotated[bool, "kNN and the probe at every evaluation, not just the last"] = False
    untrained: Annotated[bool, "score the untrained network, as the floor"] = True
    local_models: Annotated[bool, "measure the local models' embeddings before aggregation"] = False
    local_only: Annotated[bool, "also train and score each client alone"] = False
    personal: Annotated[bool, "also score a shared model on each client's own test images"] = False
    validation: Annotated[float, BELOW_ONE, "the share of the training images to hold out"] = 0.0
    patience: Annotated[int | None, POSITIVE, "evaluations without a gain before stopping"] = None
    positive_class: Annotated[str | None, "of two classes; null: the second by name"] = None
    scores: Annotated[list[str], _SCORES, "those to compute"] = field(
        default_factory=["head", "knn", "probe"].copy
    )
    calibrate: Annotated[bool, "fit the classifier's confidence on validation images"] = True
    calibration_share: Annotated[
        float | None, between(0, 0.5), "held out to calibrate on; null: a tenth, if need be"
    ] = None


@dataclass
class RuntimeConfig(Section):
    nodes: Annotated[int, between(1, 100_000), "simulated SuperNodes under `fedquad train`"] = 1
    threads: Annotated[int | None, between(1, 1024), "for one client; null: by the cores"] = None
    device: Annotated[str, one_of("auto", "cpu", "cuda", "mps"), "mps runs on the CPU"] = "auto"
    precision: Annotated[str, one_of("auto", "fp32", "bf16"), "of the backbone"] = "auto"
    memory: Annotated[float | None, POSITIVE, "GB for a run; null: by the machine"] = None
    ray_address: Annotated[str | None, "a Ray cluster to join"] = None


@dataclass
class FaultsConfig(Section):
    dropout: Annotated[float, BELOW_ONE, "the chance that a selected client drops out"] = 0.0
    poisoned: Annotated[
        float, between(0, 1), "in simulation, the share of clients that send their update times -10"
    ] = 0.0
    quorum: Annotated[float, SHARE, "the share of a round's clients that must deliver"] = 0.5
    round_timeout: Annotated[float | None, POSITIVE, "seconds; null: an hour at real sites"] = None
    connect_timeout: Annotated[float, POSITIVE, "seconds to wait for nodes"] = 300.0


@dataclass
class PrivacyConfig(Section):
    epsilon: Annotated[
        float | None, between(0.01, 100), "train with differential privacy; null: without"
    ] = None
    delta: Annotated[
        float | None, between(1e-10, 0.1), "null: 1e-5, or less for 100,000 units and more"
    ] = None
    unit: Annotated[str, one_of("image", "group", "client"), "what is protected"] = "image"
    clip: Annotated[
        float | None, POSITIVE, "the longest gradient or update of a unit; null: chosen for you"
    ] = None
    min_class_count: Annotated[
        int, NOT_NEGATIVE, "the smallest class that a client reports on; at least 5 at a real site"
    ] = 0


@dataclass
class Config(Section):
    method: dict[str, Any] = field(
        default_factory={"sampler": MethodKeys.sampler, "mining": MethodKeys.mining}.copy
    )
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    local: LocalConfig = field(default_factory=LocalConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    clients: Annotated[int | None, between(1, MAX_CLIENTS), "null: 10, or the sites"] = None
    participation: Annotated[float, SHARE, "the share of the clients drawn each round"] = 1.0
    rounds: Annotated[int, between(0, 1_000_000), "0 scores the untrained network"] = 20
    seed: Annotated[int, between(0, 2**63 - 1), "of every draw"] = 0
    aggregator: Annotated[str, "mean, median, trimmed_mean, krum or MODULE.CLASS"] = "mean"
    aggregator_settings: Annotated[dict[str, Any], "its own, as +aggregator_settings.trim=0.2"] = (
        field(default_factory=dict)
    )
    transforms: Annotated[list[str], "of each update, in order: top_k, quantise, MODULE.CLASS"] = (
        field(default_factory=list)
    )
    transform_settings: Annotated[dict[str, Any], "their own, as +transform_settings.keep=0.1"] = (
        field(default_factory=dict)
    )
    output: Annotated[str | None, "the run's folder; null: a new one under outputs/"] = None
    resume: Annotated[str | None, "a run's folder, to go on with it"] = None
    mlflow: Annotated[bool, "also log to MLflow; local, unless MLFLOW_TRACKING_URI is set"] = False
    wandb: Annotated[bool, "also log to W&B; offline, unless WANDB_MODE=online"] = False
    tensorboard: Annotated[bool, "also log to TensorBoard"] = False  # last: it ends a stored file

    def check(self, prefix: str = "") -> None:
        _check_method(self.method)
        super().check(prefix)

    def layers(self, group: str) -> tuple[str, ...]:
        """The patterns of the method's `local` or `frozen` layers."""
        return tuple(self.method.get("parameters", {}).get(group, ()))

    @property
    def personalised(self) -> bool:
        """Whether each client ends with a model of its own."""
        own = any(stage.model != "shared" for stage in stages_of(self.method))
        return own or bool(self.layers("local"))

    def conflicts(self) -> Iterator[str]:
        yield from private.conflicts(self)
        if self.personalised and not self.layers("local"):
            given = {"eval.patience": self.eval.patience, "eval.local_only": self.eval.local_only}
            for key, value in (given | {"model.own_heads": self.model.own_heads}).items():
                if value:
                    yield f"{self.method['name']} trains personal models: leave {key} out"
        if self.layers("local"):
            local = f"{self.method['name']} has local layers"
            if self.eval.patience:
                yield f"{local}, so only its last round is scored: leave eval.patience out"
            if self.eval.local_only:
                yield f"{local}, but a client alone shares none: run eval.local_only with fedavg"
            if self.model.own_heads:
                yield f"{local}, so each site has its own model already: leave model.own_heads out"
            if self.aggregator != "mean":
                yield f"{local}, whose final mean aggregator={self.aggregator} cannot guard"


def _check_method(method: dict[str, Any]) -> None:
    """As far as is possible without PyTorch. `methods.build.check_terms` does the rest."""
    for name in METHOD_KEYS:
        if name not in method:
            raise FedQuadError(f"the method needs a method.{name}")
    for name, value in method.items():
        check_value(f"method.{name}", MethodKeys.__annotations__.get(name), value)
    if not isinstance(method["terms"], dict) or not method["terms"]:
        raise FedQuadError("method.terms must name at least one term")
    for name, term in method["terms"].items():
        if not isinstance(term, dict) or not isinstance(term.get("type"), str):
            raise FedQuadError(f"method.terms.{name} needs a `type`, the name of a Term class")
        NOT_NEGATIVE.check(f"method.terms.{name}.weight", term.get("weight", 1))
    check_stages(method)
    if method["mining"] != "random" and method["sampler"] == "offline":
        raise FedQuadError("method.mining looks within a batch, so it needs method.sampler=batch")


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
