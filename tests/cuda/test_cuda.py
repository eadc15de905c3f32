"""CUDA against the CPU. These use unittest, so that they run where PyTorch is all there is."""

import subprocess
import sys
import unittest
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.cuda import QUADRUPLET, method, synthetic
from fedquad_flwr.config.schema import Config, LocalConfig, ModelConfig, RuntimeConfig
from fedquad_flwr.federation.closed_form import ask_for_features
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.methods import CrossEntropy
from fedquad_flwr.queries.catalogue import WHITENING
from fedquad_flwr.queries.exchange import Exchange

needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")


class Fading(CrossEntropy):
    """A user's term that counts its steps in Python, which a replay would skip."""

    steps = 0

    def loss(self, step):
        self.steps += 1
        return super().loss(step) / self.steps


class Poisoned(CrossEntropy):
    def end(self, visit):
        visit.report("poison", visit.labels.new_ones(()) / (visit.client != 2))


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
    "own term": replace(BASE, method=method({"type": f"{__name__}.Fading"})),
    "moon, augmented": replace(
        BASE,
        method=method({"type": "ModelContrast", "temperature": 0.5}),
        local=replace(BASE.local, augment="flip"),
    ),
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
        """With one step a visit, so that rounding which tips a ReLU has no steps to grow in."""
        for name, cfg in CASES.items():
            cfg = replace(cfg, local=replace(cfg.local, batch_size=160))
            with self.subTest(name):
                _, expected = trained(cfg, device="cpu", precision="fp32", threads=1)
                _, found = trained(cfg, precision="fp32", **runtime)
                # Adam turns the rounding of a tiny gradient into a whole step.
                tolerance = 0.1 if name == "adam" else 0.02
                self.assertLess((found - expected).norm(), tolerance * expected.norm())

    def test_the_comparison_holds_between_two_roundings_on_the_cpu(self):
        self.agree(device="cpu", threads=2, nodes=4)

    @needs_gpu
    def test_cuda_agrees_with_the_cpu(self):
        self.agree(device="cuda")

    @needs_gpu
    def test_replayed_side_by_side_gives_the_bits_of_one_by_one(self):
        """Streams take several clients each, some of one size, and the learning rate changes."""
        resnet = replace(BASE, model=ModelConfig("resnet18"))
        for name, cfg in (CASES | {"resnet": resnet}).items():
            local = replace(cfg.local, epochs=3, batch_size=8, schedule="decay")
            cfg = replace(cfg, clients=6 if name == "resnet" else 14, rounds=3, local=local)
            with self.subTest(name):
                with patch("fedquad_flwr.client.streams.MOST_STREAMS", 1):
                    alone, _ = trained(cfg, 3)
                replay = torch.cuda.CUDAGraph.replay
                with (
                    patch("fedquad_flwr.client.streams.MOST_STREAMS", 4),
                    patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replays,
                ):
                    replays.side_effect = replay
                    together, _ = trained(cfg, 3)
                self.assertEqual(replays.called, name != "own term")
                ours, theirs = (
                    (each.state.weights, each.state.shared, each.client_states)
                    for each in (together, alone)
                )
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    @needs_gpu
    def test_images_that_do_not_fit_on_the_gpu_give_the_same_model(self):
        for name in ("offline", "moon, augmented", "frozen"):
            with self.subTest(name), patch("torch.cuda.mem_get_info", return_value=(0, 0)):
                _, found = trained(CASES[name])
            self.assertTrue(torch.equal(found, trained(CASES[name])[1]))

    @needs_gpu
    def test_a_client_that_diverges_is_left_out_alone(self):
        cfg = replace(BASE, method=method({"type": f"{__name__}.Poisoned"}))
        federation = Federation(cfg, synthetic(160, 16))
        line = federation.play()
        self.assertEqual((line["clients"], list(line["missing"])), ([0, 1, 3], [2]))
        self.assertIn("diverged", line["missing"][2])

    @needs_gpu
    def test_the_clients_statistics_agree_with_the_cpu(self):
        cfg = replace(BASE, model=ModelConfig(readout="mirrored"))
        sums = []
        for device in ("cpu", "cuda"):
            built, _ = trained(cfg, 0, device=device, precision="fp32")
            population, clients = built.population, [0, 1, 2]
            patches = Exchange(WHITENING, population, population.images(clients)).run()
            sums.append([patches.mean, ask_for_features(population, built.replica, clients).mean])
        torch.testing.assert_close(*sums, rtol=1e-3, atol=1e-5)

    @needs_gpu
    def test_by_default_the_gpu_is_used_and_learns(self):
        federation, _ = trained(replace(BASE, local=LocalConfig(batch_size=16)), rounds=8)
        self.assertEqual(federation.population.cfg.runtime.device, "cuda")
        scores = federation.final_model().evaluation.summary
        self.assertGreater(scores["accuracy"]["probe"], 30)

    @unittest.skipIf(torch.cuda.is_available(), "the real thing can run here")
    def test_the_benchmark_rehearses_on_the_cpu(self):
        words = [sys.executable, "-m", "benchmarks.cuda", "--rehearse"]
        printed = subprocess.check_output(words, cwd=Path(__file__).parents[2], text=True)
        self.assertEqual(printed.count("times as fast"), 4)
