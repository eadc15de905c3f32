"""A run that learned nothing must not end as if its scores were a method's."""

from typing import Any

import torch

from fedquad_flwr.config.schema import Config
from fedquad_flwr.evaluation.intervals import wilson_interval
from fedquad_flwr.tensors import Tensors


def why_untrained(
    cfg: Config, lines: list[dict[str, Any]], initial: Tensors, weights: Tensors
) -> str | None:
    """Why `weights`, which the rounds of `lines` gave, are no trained model; else None."""
    if not lines:  # rounds=0 asks for the untrained network
        return None
    trained = [line for line in lines if line["images"]]
    if not trained:
        return (
            f"no client trained in {len(lines)} rounds, since all that were drawn dropped out: "
            "lower faults.dropout, or raise participation"
        )
    if not any(line["loss"] for line in trained):
        if not any(term.get("weight", 1) for term in cfg.method["terms"].values()):
            return "the loss was 0 in every round, since each of the method's terms has weight 0"
        return (
            "the loss was 0 in every round, so nothing was learned. A metric loss needs batches "
            "with two images of one class and an image of another: raise local.batch_size, use "
            "fewer clients or a less skewed partition, or choose a method with cross-entropy"
        )
    # A method such as FedProto shares none.
    if len(initial["parameters"]) and torch.equal(initial["parameters"], weights["parameters"]):
        return "training changed no parameter: raise local.lr or server.lr"
    return None


def poisoned_to_chance(cfg: Config, summary: dict[str, Any]) -> str | None:
    """Words for the log, if poisoned clients have left the model no better than guessing.

    Such a run finishes, since that is what it was meant to find out.
    """
    if not cfg.faults.poisoned:
        return None
    accuracy = summary.get("centres_accuracy") or summary["balanced_accuracy"]["head"]
    chance = 100 / len(summary["classes"])
    if accuracy is None or wilson_interval(accuracy, summary["test_images"])[0] > chance:
        return None
    return (
        f"with faults.poisoned={cfg.faults.poisoned} and aggregator={cfg.aggregator}, the model "
        f"is no better than chance: {accuracy:.1f}% on {len(summary['classes'])} classes"
    )
