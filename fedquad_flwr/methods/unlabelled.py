"""Whether a method can use images without a label, and which settings don't go with that."""

from collections.abc import Iterator

from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.term import Term, overrides
from fedquad_flwr.tensors import Tensors


def reads_labels(terms: list[Term]) -> bool:
    return any(term.needs_labels for term in terms)


def waits_for_guesses(terms: list[Term], shared: Tensors, rounds: int) -> bool:
    """Whether unlabelled images are of no use yet, in the round that begins with `shared`."""
    return not all(term.can_guess(shared, rounds) for term in terms)


def check_unlabelled(cfg: Config, terms: list[Term]) -> None:
    for conflict in _conflicts(cfg, terms):
        raise FedQuadError(conflict)


def _conflicts(cfg: Config, terms: list[Term]) -> Iterator[str]:
    name, guessers = cfg.method["name"], sum(overrides(term, "guess") for term in terms)
    if guessers > 1:
        yield f"{name} has {guessers} terms that guess labels, and can have one"
    if cfg.data.unlabelled and reads_labels(terms) and not guessers:
        yield (
            f"data.unlabelled=true, but {name} can't use images without a label. These can: "
            "fedquad_semi, fedsimclr, fedmoco"
        )
    if cfg.data.unlabelled or not reads_labels(terms):
        by_client = {
            "eval.local_only": cfg.eval.local_only,
            "model.own_heads": cfg.model.own_heads,
            "a personal model": cfg.personalised,
            "a term that finishes the model": any(overrides(term, "finish") for term in terms),
        }
        for what in filter(by_client.get, by_client):
            yield f"{what} needs each client's labels, and {name} trains where there may be none"
    if not cfg.data.labelled:
        needing = {
            name: reads_labels(terms),
            "data.unlabelled=false": not cfg.data.unlabelled,
            "model.readout": cfg.model.readout != "none",
            "eval.patience": cfg.eval.patience,
            "eval.personal": cfg.eval.personal,
        }
        for what in filter(needing.get, needing):
            yield f"{what} needs some labels, and data.labelled=0 leaves none"
