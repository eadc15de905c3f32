"""From a method's settings to its terms."""

from typing import Any

from fedquad_flwr import methods
from fedquad_flwr.config.parts import build_part, check_part, find_part
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.term import Term, overrides
from fedquad_flwr.models.global_generator import IN_USE, seeded
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator

_OURS = {name: x for name, x in vars(methods).items() if Term in getattr(x, "__mro__", ())[1:]}


def build_terms(method: dict[str, Any]) -> list[Term]:
    with IN_USE:  # a user's term may draw, while another run of a sweep makes its network
        return [_build(f"method.terms.{name}", **term) for name, term in method["terms"].items()]


def may_draw(method: dict[str, Any]) -> bool:
    """Whether a term may use PyTorch's generator: the user's own, or one of ours that says so."""
    kinds = [term["type"] for term in method["terms"].values()]
    return any(kind not in _OURS or _OURS[kind].draws_numbers for kind in kinds)


def with_modules(network: Network, method: dict[str, Any], seed: int) -> Network:
    """Add the terms' own modules to an untrained network, with the weights of this seed."""
    if network.spec.term_modules:
        for name, term in zip(method["terms"], build_terms(method), strict=True):
            with seeded(generator(seed, f"module of {name}")):
                try:
                    module = term.build(network)
                except ValueError as error:
                    raise FedQuadError(f"method.terms.{name}: {error}") from error
            if module is not None:
                network.terms[name] = module
        network.freeze()
    return network


def check_terms(method: dict[str, Any]) -> None:
    """Hold each term's settings to the annotations of its class."""
    for (name, settings), term in zip(method["terms"].items(), build_terms(method), strict=True):
        check_part(f"method.terms.{name}", type(term), settings)
        if "weight" in settings and not term.weighted:
            raise FedQuadError(f"method.terms.{name}.weight would have no effect: it adds no loss")


def check_several_labels(method: dict[str, Any]) -> None:
    """Refuse a method that needs one class for each image."""
    terms, cause = build_terms(method), "the images have several labels each"
    for name, term in zip(method["terms"], terms, strict=True):
        if not term.several_labels:
            raise FedQuadError(
                f"{cause}, which the term {name} ({type(term).__name__}) of {method['name']} can't "
                "take: use fedquad, or in a term of your own set several_labels = True"
            )
    if not any(term.needs_head for term in terms):
        raise FedQuadError(
            f"{cause}, but {method['name']} has no head and picks one class by its centre: use a "
            "method with cross-entropy, such as fedquad"
        )


def check_per_image(method: dict[str, Any], target: str) -> None:
    """Refuse a method whose gradient can't be taken, and clipped, for each image by itself."""
    for name, term in zip(method["terms"], build_terms(method), strict=True):
        if not term.per_image or (term.partners and target == "several"):
            raise FedQuadError(
                f"the term {name} ({type(term).__name__}) of {method['name']} ties a client's "
                "images together, so clipping doesn't bound what one of them does: use "
                "privacy.unit=client or method=fedquad_plus, or in a term of your own that "
                "doesn't, set per_image = True"
            )


def check_last_step(method: dict[str, Any], readout: str) -> None:
    for name, term in zip(method["terms"], build_terms(method), strict=True):
        if overrides(term, "finish") and readout != "none":
            raise FedQuadError(
                f"model.readout={readout} would replace the head that method.terms.{name} "
                "finishes: use one of them"
            )


def check_for_sites(method: dict[str, Any]) -> None:
    """Refuse a method that needs more of a real site than its part of a protected sum."""
    for name, term in zip(method["terms"], build_terms(method), strict=True):
        refusal = f"{method['name']} is for simulations only: its term {name}"
        if term.needs_each_client:
            raise FedQuadError(
                f"{refusal} needs each client's own class means, and a real site sends those "
                "only into a masked sum"
            )
        if overrides(term, "finish"):
            raise FedQuadError(
                f"{refusal} needs statistics of each class after the last round, such as its "
                "covariance, from which a small class's embeddings can be recovered. "
                "model.readout=head solves a head from sums that are protected"
            )


def _build(key: str, /, type: str, **settings: Any) -> Term:
    return build_part(key, find_part(key, type, Term, _OURS), settings)
