"""CUDA against the CPU. These use unittest, so that they run where PyTorch is all there is."""

import subprocess
import sys
import unittest
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cuda import QUADRUPLET, method, synthetic
from fedquad_flwr.config.schema import Config, LocalConfig, ModelConfig, RuntimeConfig
from fedquad_flwr.federation.in_process import Federation

BASE = Config(
    method(QUADRUPLET),
    local=LocalConfig(epochs=1, batch_size=16, optimizer="sgd", lr=0.01),
    clients=4,
)
CASES = {
    "fedquad": BASE,
    "offline": replace(BASE, method=method(QUADRUPLET, sampler="offline")),
    "mined": replace(BASE, method=method(QUADRUPLET, mining="semihard")),
    "moon": replace(BASE, method=method({"type": "ModelContrast", "temperature": 0.5})),
    "drift": replace(BASE, method=method({"type": "Proximal"}, {"type": "ControlVariates"})),
    "supcon": replace(BASE, method=method({"type": "SupCon", "temperature": 0.5})),
    "fedproc": replace(BASE, method=method({"type": "Prototypes", "temperature": 1.0})),
    "augmented": replace(BASE, local=replace(BASE.local, augment="flip_crop")),
    "frozen": replace(BASE, model=ModelConfig(frozen=True)),
    "adam": replace(BASE, local=LocalConfig(epochs=1, batch_size=16, keep_optimizer=True)),
}


def trained(cfg, rounds=2, **runtime):
    """The federation, and how its parameters moved."""
    federation = Federation(replace(cfg, runtime=RuntimeConfig(**runtime)), synthetic(160, 16))
    start = federation.state.weights["parameters"]
    for _ in range(rounds):
        assert not federation.play()["missing"]
    return federation, federation.state.weights["parameters"] - start


class Agreement(unittest.TestCase):
    def agree(self, **runtime):
        for name, cfg in CASES.items():
            with self.subTest(name):
                _, expected = trained(cfg, device="cpu", precision="fp32", threads=1)
                _, found = trained(cfg, precision="fp32", **runtime)
                # Adam turns the rounding of a tiny gradient into a whole step.
                tolerance = 0.1 if name == "adam" else 0.02
                self.assertLess((found - expected).norm(), tolerance * expected.norm())

    def test_the_comparison_holds_between_two_roundings_on_the_cpu(self):
        self.agree(device="cpu", threads=2, nodes=4)

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_cuda_agrees_with_the_cpu(self):
        self.agree(device="cuda")

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_by_default_the_gpu_is_used_and_learns(self):
        federation, _ = trained(replace(BASE, local=LocalConfig(batch_size=16)), rounds=8)
        self.assertEqual(federation.population.cfg.runtime.device, "cuda")
        scores = federation.population.evaluate(federation.state.weights, True, None).summary
        self.assertGreater(scores["accuracy"]["probe"], 30)

    @unittest.skipIf(torch.cuda.is_available(), "the real thing can run here")
    def test_the_benchmark_rehearses_on_the_cpu(self):
        words = [sys.executable, "-m", "benchmarks.cuda", "--rehearse"]
        printed = subprocess.check_output(words, cwd=Path(__file__).parents[2], text=True)
        self.assertIn("10-client run", printed)
