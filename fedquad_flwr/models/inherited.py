"""An earlier model's frozen and local layers, on their way to the clients.

A client builds those layers from the seed, so a round's weights don't hold them. Under `model.init`
they go with every task, as one packed tensor, and so a site that joins late or restarts has them.
"""

import torch

from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors

KEY = "inherited"


def packed(network: Network, tensors: Tensors) -> Tensors:
    """What a task must hold for a client to make this untrained network's layers `tensors`.

    Layers that are the same already, such as a frozen pretrained backbone, are left out.
    """
    from safetensors.torch import save

    other = {
        name: tensors[name].contiguous().clone()
        for name, own in _unshared(network).items()
        if name in tensors and not torch.equal(own.detach().cpu(), tensors[name])
    }
    return {KEY: torch.frombuffer(bytearray(save(other)), dtype=torch.uint8)} if other else {}


def bytes_in(task_tensors: Tensors) -> bytes:
    """Empty for a run that inherits no such layers."""
    return task_tensors[KEY].numpy().tobytes() if KEY in task_tensors else b""


def inherit(network: Network, content: bytes) -> Network:
    """The network, with the layers in `content` in place of its own frozen and local ones."""
    if content:
        from safetensors.torch import load

        sent = load(content)
        network.load_state_dict({k: sent[k] for k in _unshared(network) if k in sent}, strict=False)
    return network


def _unshared(network: Network) -> Tensors:
    shared = set(map(id, network.changing_tensors()[0].values()))
    state = network.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if id(tensor) not in shared}
