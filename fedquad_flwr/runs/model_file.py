"""model.safetensors: the weights, and in its metadata all that is needed to predict."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.runs import FORMAT


def save_model(path: Path, network: Network, centres: Tensor | None, precision: str) -> None:
    write_atomically(path, model_bytes(network, centres, precision))


def model_bytes(network: Network, centres: Tensor | None, precision: str) -> bytes:
    """`centres` holds each class's mean training embedding, NaN where there is none."""
    tensors = network.state_dict() | ({} if centres is None else {"centres": centres})
    # One key, because safetensors writes several in no fixed order.
    header = {"format": FORMAT, "spec": asdict(network.spec), "precision": precision}
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return save(plain, {"fedquad": json.dumps(header)})


def load_model(path: Path) -> tuple[Network, Tensor | None, str]:
    """The network in evaluation mode, its class centres, and the precision it was scored in."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fedquad"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT:
            raise FedQuadError(f"{path} was written by a newer FedQuad: upgrade to open it")
        centres = tensors.pop("centres", None)
        spec = ModelSpec.from_json(header["spec"])
        # Before anything is built, so that a false header can't make it allocate much.
        if spec.embedding != len(tensors["embedding.bias"]) or spec.channels != len(spec.mean):
            raise ValueError("its header doesn't match its weights")
        network = Network(spec, pretrained=False)
        network.load_state_dict(tensors)
        return network.eval(), centres, header["precision"]
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FedQuadError(f"{path} is not a whole FedQuad model ({error})") from error
