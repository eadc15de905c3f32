"""Where `flwr run` was typed.

The ServerApp inherits its directory from the SuperLink daemon, which has that of the first
command ever run. Flower passes on no other, but with --stream the command is still there to ask.
"""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil

SUBMITS_WITHIN = 120.0  # seconds from the command's start to the run's submission


def prompt_directory(submitted_at: str, overrides: str) -> Path | None:
    """None if no such command is there, or several from different directories."""
    submitted = datetime.fromisoformat(submitted_at).timestamp()
    me, found = psutil.Process().username(), set()
    for process in psutil.process_iter(["cmdline", "create_time", "username"]):
        words, started = process.info["cmdline"] or [], process.info["create_time"] or 0
        names = [Path(word).stem for word in words[:3]]
        if "flwr" not in names or "run" not in words or process.info["username"] != me:
            continue
        line = " ".join(words).replace("\\", "")  # TOML may have had quotes escaped
        ours = (overrides in line or ".toml" in line) if overrides else "overrides=" not in line
        # Process times are coarse, so it may seem to have started after it submitted.
        if ours and -2 < submitted - started < SUBMITS_WITHIN and process.pid != os.getpid():
            with suppress(psutil.Error):
                found.add(Path(process.cwd()))
    return found.pop() if len(found) == 1 else None
