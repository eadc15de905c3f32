"""Each form of a private run on the GPU: without noise, its first sums are the CPU's."""

import unittest
from importlib.util import find_spec
from unittest.mock import patch

import torch

FORMS = {
    "fixed_features": "method=fedquad_plus",
    "dp_sgd": "method=fedquad local.batch_size=65536 local.augment=none",
    "clipped_updates": "method=fedproc privacy.unit=client local.epochs=1 local.optimizer=sgd",
}


def sums(line, device):
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.data.load import load_dataset
    from fedquad_flwr.federation.in_process import Federation

    cfg = compose(f"privacy.epsilon=8 rounds=1 runtime.precision=fp32 {line}".split())
    cfg.runtime.device = device
    federation = Federation(cfg, load_dataset(cfg.data))
    with patch("fedquad_flwr.privacy.gaussian.with_noise", lambda total, _: total):
        federation.play()
        federation.final_model()
    return {name: each for name, each in federation.kept.items() if name.startswith("released/")}


@unittest.skipUnless(
    torch.cuda.is_available() and find_spec("hydra") and find_spec("opacus"),
    "needs a GPU, Hydra and Opacus",
)
class PrivateForms(unittest.TestCase):
    def test_they_agree_with_the_cpu(self):
        for form, line in FORMS.items():
            ours, expected = sums(line, "cuda"), sums(line, "cpu")
            for name, each in expected.items():
                with self.subTest(form=form, sum=name):
                    self.assertLess((ours[name] - each).norm(), 0.05 * each.norm())
