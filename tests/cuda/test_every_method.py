"""Each file under conf/method, as a whole run on the GPU and on the CPU."""

import json
import tempfile
import unittest
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file

METHODS = sorted(path.stem for path in (Path(__file__).parents[2] / "conf/method").glob("*.yaml"))
SETTINGS = [
    *("clients=6", "local.epochs=1", "local.batch_size=64", "eval.untrained=false"),
    # Adam turns the rounding of a tiny gradient into a whole step.
    *("local.optimizer=sgd", "local.lr=0.003", "runtime.precision=fp32"),
]


def run(folder, *overrides):
    """The run's summary, each round's loss, and the parameters of its checkpoint."""
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.queries.messages import DirectLink
    from fedquad_flwr.runs.driver import drive
    from fedquad_flwr.simulation.worker import SimulatedWorker

    drive(
        compose([*SETTINGS, *overrides, f"output={folder}"]), DirectLink(SimulatedWorker(2).handle)
    )
    summary = json.loads((folder / "summary.json").read_text())
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").open()]
    return summary, losses, load_file(folder / "checkpoint.safetensors")["weights/parameters"]


@unittest.skipUnless(torch.cuda.is_available() and find_spec("hydra"), "needs a GPU and Hydra")
class EveryMethod(unittest.TestCase):
    def agree(self, method):
        with tempfile.TemporaryDirectory() as scratch:

            def on(device, rounds):
                given = (f"method={method}", f"runtime.device={device}", f"rounds={rounds}")
                if method in ("fedquad_pretrained", "fedpcl"):  # so that nothing is downloaded
                    given += ("model.backbone=cnn", "data.size=8")
                return run(Path(scratch, f"{device}-{rounds}"), *given)

            ours, losses, parameters = on("cuda", 2)
            cpu, expected_losses, expected = on("cpu", 2)
            last_round = expected - on("cpu", 1)[2]
        self.assertEqual(ours["device"], "cuda")
        torch.testing.assert_close(losses, expected_losses, rtol=5e-3, atol=0)
        if len(parameters):  # FedProto and FedPCL share none
            self.assertLess((parameters - expected).norm(), 0.1 * last_round.norm())
        for name, score in cpu["accuracy"].items():
            self.assertAlmostEqual(ours["accuracy"][name], score, delta=2)


for _method in METHODS:
    setattr(EveryMethod, f"test_{_method}", lambda self, method=_method: self.agree(method))
