"""A copy of a network under other last layers, without building its backbone again."""

import copy
from dataclasses import replace

from torch import nn

from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors


def rebuilt(network: Network, tensors: Tensors, readout: str) -> Network:
    """A copy with these of its tensors replaced. The embedding and the head may change shape."""
    twin = copy.deepcopy(network)
    twin.terms.clear()
    for name in ("embedding", "head"):
        if (weight := tensors.get(f"{name}.weight")) is not None:
            layer = nn.utils.skip_init(nn.Linear, *weight.shape[::-1], device=twin.mean.device)
            setattr(twin, name, layer)
    twin.load_state_dict(twin.state_dict() | tensors)
    size, head = twin.embedding.out_features, twin.head is not None
    twin.spec = replace(twin.spec, readout=readout, embedding=size, head=head, term_modules=False)
    return twin


def own_tensors(network: Network) -> Tensors:
    """All that `rebuilt` needs to make this network from another one of its run."""
    shared = network.changing_tensors()[0]
    return {
        name: tensor.detach().cpu().contiguous()
        for name, tensor in network.predicting_tensors().items()
        if name in shared or not name.startswith("backbone.")
    }
