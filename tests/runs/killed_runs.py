"""Start a run and kill -9 it twenty times, resuming each time. Prints the rounds done at each kill.

Each life is a fork of this process, which saves twenty imports of PyTorch.
"""

import json
import os
import random
import signal
import sys
import time
from itertools import count
from pathlib import Path

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.runs.jobs import place_run
from fedquad_flwr.simulation.worker import SimulatedWorker


def live(cfg, tell):
    """Tells the parent when each round's training begins. At the third it waits to be killed."""
    begun = count(1)
    worker = SimulatedWorker(2)

    def handle(task):
        if task.kind == "train":
            os.write(tell, b".")
            if next(begun) == 3:
                signal.pause()
        return worker.handle(task)

    drive(cfg, DirectLink(handle))


def main(folder, *overrides):
    rng, kills = random.Random(0), []
    fresh, again = compose([*overrides, f"output={folder}"]), compose([f"resume={folder}"])
    while len(kills) < 20:
        cfg = place_run(Job(again if kills else fresh, []), Path(folder))
        hear, tell = os.pipe()
        if not (child := os.fork()):
            live(cfg, tell)
            os._exit(0)
        os.close(tell)
        # Anywhere within about a round and its checkpoint, however fast the machine is.
        os.read(hear, 1)
        began = time.monotonic()
        if len(kills) % 2 == 0:
            os.read(hear, 1)
            pace = time.monotonic() - began
        time.sleep(rng.uniform(0, pace) * (0.5 if len(kills) % 2 == 0 else 1))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the run ended before it was killed"
        kills.append(len(Path(folder, "metrics.jsonl").read_text().splitlines()))
    print(json.dumps(kills))


if __name__ == "__main__":
    main(*sys.argv[1:])
