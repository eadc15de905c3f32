"""The list of settings in `fedquad train --help`."""

import json
from textwrap import fill
from typing import Any

from fedquad_flwr.config.keys import ANNOTATIONS, dotted
from fedquad_flwr.config.rules import OnlyFor, Rule, notes

WIDTH, INDENT = 100, 36


def explain_settings(values: dict[str, Any]) -> str:
    """Each setting as it would be typed, with its meaning and its rule."""
    lines = []
    for key, value in dotted(values).items():
        hint, group = ANNOTATIONS.get(key), key.partition(".")[0]
        words = notes(hint, str) + [f"({rule.wording})" for rule in notes(hint, Rule)]
        words += [f"[{group}={'|'.join(each.options)}]" for each in notes(hint, OnlyFor)]
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        typed = f"{key}={text}  ".ljust(INDENT)
        wrapped = fill(" ".join(words), WIDTH, initial_indent=typed, subsequent_indent=" " * INDENT)
        lines.append(wrapped or typed.rstrip())
    return "\n".join(lines)
