"""model.safetensors: the weights, and in its metadata all that is needed to predict."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec, names_a_class
from fedquad_flwr.runs import FORMAT
from fedquad_flwr.tensors import Tensors

NOT_WHOLE = "is not a whole FedQuad model"


def save_model(path: Path, network: Network, centres: Tensor | None, precision: str) -> None:
    write_atomically(path, model_bytes(network, centres, precision))


def model_bytes(network: Network, centres: Tensor | None, precision: str) -> bytes:
    """`centres` holds each class's mean training embedding, NaN where there is none."""
    tensors = network.predicting_tensors() | ({} if centres is None else {"centres": centres})
    spec = replace(network.spec, term_modules=False)
    # One key, because safetensors writes several in no fixed order.
    header = {"format": FORMAT, "spec": asdict(spec), "precision": precision}
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return save(plain, {"fedquad": json.dumps(header)})


def read_spec(path: Path) -> ModelSpec:
    """It builds no network, so it needs no backbone's code."""
    return _read(path)[0]


def model_id(content: bytes) -> str:
    """What a model is known by, since a path may come to hold another."""
    return hashlib.sha256(content).hexdigest()[:32]


def read_weights(path: Path) -> tuple[ModelSpec, Tensors]:
    """The spec, and the tensors with any `centres`. It too needs no backbone's code."""
    spec, tensors, _ = _read(path)
    rows = (len(spec.classes), spec.embedding)
    shapes = {"head.weight": rows, "head.bias": rows[:1]} if spec.head else {}
    shapes |= {"centres": rows} if "centres" in tensors else {}
    with _blaming(path, NOT_WHOLE):
        if any(tensors[name].shape != shape for name, shape in shapes.items()):
            raise ValueError("its classifier doesn't fit its classes")
    return spec, tensors


def load_model(path: Path, backbone: str | None = None) -> tuple[Network, Tensor | None, str]:
    """The network in evaluation mode, its class centres, and the precision it was scored in.

    A file never chooses what is imported: for a class of the user's, `backbone` must name it.
    """
    spec, tensors, precision = _read(path)
    if spec.own_backbone and backbone is None:
        raise FedQuadError(
            f"{path} needs the class {spec.backbone}, and a model file can't make FedQuad import "
            f"code. If you trust it, add --backbone {spec.backbone} or, in Python, "
            f'backbone="{spec.backbone}"'
        )
    if backbone is not None and backbone != spec.backbone:
        if not (spec.own_backbone and names_a_class(backbone)):
            raise FedQuadError(f"{path} has the backbone {spec.backbone!r}, not {backbone!r}")
        spec = replace(spec, backbone=backbone)  # the class has moved, or has a new name
    centres = tensors.pop("centres", None)
    with _blaming(path, f"doesn't fit {spec.backbone}" if spec.own_backbone else NOT_WHOLE):
        network = Network(spec, pretrained=False)
        network.load_state_dict(tensors)
    return network.eval(), centres, precision


def _read(path: Path) -> tuple[ModelSpec, Tensors, str]:
    with _blaming(path, NOT_WHOLE):
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fedquad"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT:
            raise FedQuadError(f"{path} was written by a newer FedQuad: upgrade to open it")
        spec = ModelSpec.from_json(header["spec"])
        # Before anything is built, so that a false header can't make it allocate much.
        if spec.embedding != len(tensors["embedding.bias"]) or spec.channels != len(spec.mean):
            raise ValueError("its header doesn't match its weights")
        if not isinstance(spec.backbone, str):
            raise ValueError("its backbone has no name")
        return spec, tensors, header["precision"]


@contextmanager
def _blaming(path: Path, fault: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FedQuadError(f"{path} {fault} ({error})") from error
