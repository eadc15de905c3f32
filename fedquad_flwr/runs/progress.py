"""A line for each round. Plain lines read as well in Flower's log stream as in a terminal."""

import logging
import time
from datetime import timedelta
from typing import Any

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, label: str, rounds: int) -> None:
        self.label, self.rounds = label, rounds
        self._marks = [time.perf_counter()]

    def show(self, line: dict[str, Any]) -> None:
        self._marks = [*self._marks[-10:], time.perf_counter()]
        pace = (self._marks[-1] - self._marks[0]) / (len(self._marks) - 1)
        parts = [
            f"round {line['round']:>{len(str(self.rounds))}}/{self.rounds}",
            *_training_in_words(line),
            f"{line['train_seconds']:.2f} s",
            f"{timedelta(seconds=round(pace * (self.rounds - line['round'])))} left",
        ]
        log.info("%s%s", self.label, "  ".join([*parts, scores_in_words(line)]).rstrip())


def _training_in_words(line: dict[str, Any]) -> list[str]:
    if line["images"] is None:  # a private run, whose draw of clients may be secret too
        return [f"{len(line['clients'])} clients"] if line["clients"] else []
    loss = "no loss" if line["loss"] is None else f"loss {line['loss']:.3f}"
    return [f"{len(line['clients'])} clients", loss]


def scores_in_words(scores: dict[str, Any]) -> str:
    percents = scores.get("accuracy", {}) | {
        "centres": scores.get("centres_accuracy"),
        "validation": scores.get("validation"),
    }
    words = [f"{name} {value:.1f}%" for name, value in percents.items() if value is not None]
    if mean := scores.get("auroc", {}).get("mean"):
        words.insert(0, f"mean AUROC {mean:.3f}")
    if scores.get("separation"):
        words.append(f"inter/intra {scores['separation']:.2f}")
    return ", ".join(words)
