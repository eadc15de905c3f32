"""pytorch-metric-learning's losses and miners as a term."""

import pytest
import torch
from float64 import float64
from pytorch_metric_learning import distances, losses, miners
from test_loop import agree, supervised, train
from test_method_steps import visit_of

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.methods.metric_learning import classes_of

# What a class needs beside its defaults.
SETTINGS = {
    "CrossBatchMemory": "{loss:{type:ContrastiveLoss},memory_size:16}",
    "MultipleLosses": "{losses:[{type:ContrastiveLoss},{type:ArcFaceLoss}]}",
    "P2SGradLoss": "{descriptors_dim:16}",
    "RankedListLoss": "{margin:0.4,Tn:1}",
}
BASES = {"BaseMetricLossFunction", "BaseLossWrapper", "GenericPairLoss", "BaseMiner"}
# These take no labels, or batches that are laid out in their own way.
UNFIT = {"SelfSupervisedLoss", "VICRegLoss", "ManifoldLoss", "SmoothAPLoss"}
UNFIT_MINER = "EmbeddingsAlreadyPackagedAsTriplets"


def metric_visit(*overrides):
    return visit_of("metric_learning", *(f"++method.{each}" for each in overrides))


@float64()
def test_a_loss_and_a_miner_with_their_settings():
    visit = metric_visit(
        "loss=TripletMarginLoss", "loss_settings={margin:0.3,distance:{type:CosineSimilarity}}",
        "miner=BatchHardMiner", "beta=2",
    )  # fmt: skip
    criterion = losses.TripletMarginLoss(0.3, distance=distances.CosineSimilarity())

    def objective(network, batch):
        (z, loss), labels = supervised(visit, network, batch), visit.labels[batch]
        return loss + 2 * criterion(z, labels, miners.BatchHardMiner()(z, labels))

    agree(visit, objective)


@float64()
def test_a_losss_parameters_are_trained_and_sent():
    visit, criterion = metric_visit("loss=ProxyAnchorLoss"), losses.ProxyAnchorLoss(4, 16)

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        [criterion.proxies] = network.terms["metric"]
        return loss + criterion(z, visit.labels[batch])

    agree(visit, objective)
    before, after = (visit.replica.named(each) for each in (visit.received, visit.weights()))
    assert not before["terms.metric.0"].equal(after["terms.metric.0"])


NAMES = [
    f"{key}={name}"
    for key, kind in (("loss", "losses"), ("miner", "miners"))
    for name in sorted(classes_of(kind).keys() - BASES - UNFIT - {UNFIT_MINER})
    if not name.endswith("Mixin")
]


@pytest.mark.parametrize("choice", NAMES)
def test_each_trains_its_parameters_and_keeps_nothing_between_clients(choice):
    settings = f"loss_settings={SETTINGS.get(choice.partition('=')[2], '{}')}"
    visit, results = metric_visit(choice, settings), []
    for seed in range(2):
        torch.manual_seed(seed)
        visit.load(visit.received)
        train(visit)
        results.append(visit.weights()["parameters"])
    assert results[0].equal(results[1]) and results[0].isfinite().all()
    before, after = (visit.replica.named(each) for each in (visit.received, visit.weights()))
    own = [name for name in before if name.startswith("terms.")]
    assert not any(before[name].equal(after[name]) for name in own)
    assert len(own) == len(list(visit.replica.network.terms.parameters()))  # and no buffer


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("loss=os.system", "is none of"),
        ("loss=torch", "is none of"),
        ("loss=BatchHardMiner", "is none of"),
        ("miner=__builtins__", "is none of"),
        ("loss_settings={distance:{type:eval}}", "'eval' is none of"),
        ("loss_settings={distance:{_target_:builtins.print}}", "'' is none of"),
        ("loss_settings={num_classes:3}", "follows from the model"),
        ("loss_settings={alpha:100000}", "at most 4,096"),
        ("loss_settings={margins:1}", "margins"),
        ("miner_settings={epsilon:1}", "no miner"),
        (f"miner={UNFIT_MINER}", f"with {UNFIT_MINER} fails"),
        *((f"loss={name}", f"{name} fails") for name in sorted(UNFIT)),
    ],
)
def test_nothing_else_can_be_named(setting, said):
    with pytest.raises(FedQuadError, match=said):
        metric_visit(setting)
