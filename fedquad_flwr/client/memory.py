"""How many clients' steps fit in memory at once."""

import torch
from torch import Tensor

from fedquad_flwr.client.plan import passes_per_step, views_of
from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.hardware import cores, memory
from fedquad_flwr.methods.build import build_terms
from fedquad_flwr.models.network import Network

GB = 1e9
PER_CORE = 4 * GB  # what schedulers commonly allow. They may enforce it without our seeing it.
# Measured peaks are 0.8 to 1.6 times the activations that the backward pass needs. Without one,
# they are 2 to 5 times the largest activation.
TRAINED_PEAK, FROZEN_PEAK = 1.3, 4
MODEL_COPIES = 8  # the weights as received, trained and sent, the gradient, Adam's moments, the sum


def clients_that_fit(cfg: Config, network: Network, largest: int, refuse: bool = True) -> int:
    """How many clients of up to `largest` images can train at once on the network's device.

    If not even one can, the error says what to lower. Without `refuse`, the answer is then 1.
    """
    trained = sum(each.nbytes for each in network.parameters() if each.requires_grad)
    terms = build_terms(cfg.method)
    passes = passes_per_step(cfg, max(term.partners for term in terms)) + len(views_of(terms))
    image, batch = passes * bytes_per_image(network), min(largest, cfg.local.batch_size)
    free, fixed = room(cfg, network.mean.device), MODEL_COPIES * trained
    step = fixed + batch * image
    if step > free and refuse:
        fits = int((free - fixed) / image)
        fix = f"Set local.batch_size={fits}, or lower" if fits > 1 else "Lower"
        more = "" if network.mean.is_cuda else ", or allow more with runtime.memory=GB"
        raise FedQuadError(
            f"a step on {batch} images of {network.spec.size} pixels needs about {step / GB:.1f} "
            f"GB, and there is room for {free / GB:.1f}. {fix} data.size{more}"
        )
    return max(1, int(free / step))


def bytes_per_image(network: Network) -> float:
    """A step's peak memory for each image, from what autograd keeps of a blank one."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    spec, training = network.spec, network.training
    blank = network.normalised(network.mean.new_zeros(1, spec.size, spec.size, spec.channels))
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: blank):
        network.eval().features(blank.requires_grad_())
    network.train(training)
    # Weights are kept too, transposed or as copies in bf16, but they don't grow with the batch.
    weights = {shape for each in network.parameters() for shape in (each.shape, each.shape[::-1])}
    activations = (each for each in kept.values() if each.shape not in weights)
    sizes = [each.untyped_storage().nbytes() for each in activations] or [blank.nbytes]
    return FROZEN_PEAK * max(sizes) if spec.frozen else TRAINED_PEAK * sum(sizes)


def room(cfg: Config, device: torch.device) -> float:
    """The bytes for steps: the limit, less what the server, Ray and idle workers take."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory - 2 * GB
    default = min(memory(), PER_CORE * max(cores(), 2))
    limit = cfg.runtime.memory * GB if cfg.runtime.memory else default
    return max(limit - (1.5 + cores() / 4) * GB, limit / 4)
