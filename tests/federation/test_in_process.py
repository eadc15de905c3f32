"""`Federation` gives the model that a run stores."""

import pytest

from fedquad_flwr.config.compose import compose
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.runs import model_file

STOPS_EARLY = "rounds=9 eval.every=1 eval.validation=0.1 eval.patience=1 local.lr=1e-9"


@pytest.mark.parametrize(
    "overrides",
    ["method=fedquad_plus", "method=fedquad_no_ce", f"{STOPS_EARLY} model.bn_momentum=1e-6"],
)
def test_it_gives_the_same_file(drive, federation, overrides):
    overrides = overrides.split()
    run, built = drive(*overrides), federation(*overrides, rounds=2)
    assert [line["loss"] for line in built.lines] == [line["loss"] for line in run.lines]
    assert built.done
    final = built.final_model()
    assert model_file.model_bytes(final.network, final.centres, "fp32") == run.model


def test_it_refuses_what_a_run_refuses(federation):
    with pytest.raises(FedQuadError, match=r"quadruplet\.distance must be one of"):
        federation("method.terms.quadruplet.distance=sqaured")
    cfg = compose([])
    cfg.local.optimizer = "sdg"
    with pytest.raises(FedQuadError, match=r"local\.optimizer must be one of"):
        Federation(cfg, None)
