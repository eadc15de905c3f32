"""What methods do at the server, against their papers' formulas on the clients' own models."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedquad_flwr.client import answers
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.federation.final_steps import fit_head
from fedquad_flwr.methods import Extrapolation, NormalisedAveraging, ServerRound, VirtualEmbeddings
from fedquad_flwr.seeds import generator

FEW = ("clients=30", "participation=0.1", "local.epochs=1", "local.batch_size=16")


@pytest.fixture
def visits(monkeypatch):
    """Each visit's client, images, change of parameters and embeddings, as its training ends."""
    found, answer_of = [], answers.answer_of

    def spy(visit, state):
        update = (visit.weights()["parameters"] - visit.received["parameters"]).double()
        found.append((visit.client, visit.labels, update, visit.embeddings()))
        return answer_of(visit, state)

    monkeypatch.setattr(answers, "answer_of", spy)
    return found


def play(built, visits):
    """A round's shares of the images, the clients' updates, and the server's."""
    before = built.state.weights["parameters"]
    visits.clear()
    built.play()
    images = torch.tensor([len(visit[1]) for visit in visits]).double()
    updates = torch.stack([visit[2] for visit in visits])
    return images / images.sum(), updates, (built.state.weights["parameters"] - before).double()


def assert_near(found, expected):
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_feddyn_adds_the_mean_drift_of_all_the_clients(federation, visits):
    built = federation("method=feddyn", *FEW)
    sizes = built.population.sizes
    drifts = torch.zeros(30, len(built.state.weights["parameters"])).double()
    for _ in range(3):
        shares, updates, step = play(built, visits)
        drifts[[visit[0] for visit in visits]] += updates
        assert_near(step, shares @ updates + torch.tensor(sizes / sizes.sum()) @ drifts)
    assert not built.state.shared  # so it costs no more bytes than FedAvg


def test_fednova(federation, visits):
    shares, updates, step = play(federation("method=fednova", "local.momentum=0", *FEW), visits)
    steps = torch.tensor([max(1, -(-(len(visit[1]) - 1) // 16)) for visit in visits]).double()
    assert len(set(steps.tolist())) > 1
    assert_near(step, (shares @ steps) * (shares / steps) @ updates)


def test_fedexp(federation, visits):
    built = federation("method=fedexp", *FEW, "participation=0.3", "partition.alpha=0.05")
    shares, updates, step = play(built, visits)
    mean = shares @ updates
    length = shares @ updates.square().sum(1) / (2 * (mean @ mean + 0.001))
    assert length > 1.1
    assert_near(step, length * mean)


@pytest.mark.parametrize("method", ["fednova", "fedrep"])
def test_a_poisoned_client_magnifies_what_it_would_have_sent(federation, method):
    start = federation(f"method={method}", *FEW).state.weights["parameters"]
    fair, poisoned = (
        federation(f"method={method}", *FEW, f"faults.poisoned={share}", rounds=1)
        for share in (0, 0.99)
    )
    assert poisoned.lines[0]["poisoned"] == poisoned.lines[0]["clients"]
    step = fair.state.weights["parameters"] - start
    assert_near(poisoned.state.weights["parameters"] - start, -10 * step)


@pytest.mark.parametrize("term", [Extrapolation(0.001), NormalisedAveraging("sgd", 0.9)])
def test_a_report_that_noise_made_negative_leaves_the_average(term):
    reported = dict.fromkeys(("squared_update", "effective_steps"), torch.tensor(-5.0))
    average = torch.tensor([1.0, 2.0])
    assert term.server_step(average, ServerRound(torch.zeros(2), reported, 1, {})).equal(average)


def test_fedpcl_hands_every_clients_prototypes_to_all(federation, visits):
    built = federation("method=fedpcl", "model.backbone=cnn", *FEW, "partition.alpha=0.1")
    built.play()
    labels, embeddings = (torch.cat([visit[part] for visit in visits]) for part in (1, 3))
    overall = torch.stack([embeddings[labels == c].mean(0) for c in range(10)]).nan_to_num()
    expected = [
        torch.stack([z[own == c].mean(0) if c in own else overall[c] for c in range(10)])
        for _, own, _, z in sorted(visits, key=lambda visit: visit[0])
    ]
    torch.testing.assert_close(built.state.shared["prototypes"], overall)
    torch.testing.assert_close(built.state.shared["clients"], torch.stack(expected))


def test_ccvr_fits_the_head_to_draws_from_the_pooled_gaussians(federation):
    built = federation("method=ccvr", "model.embedding=8", "participation=0.2", rounds=1)
    network, train = built.model(built.state.weights).network, built.population.dataset.train
    index = np.concatenate([built.population.split.clients[c] for c in built.lines[0]["clients"]])
    z, labels = embed(network, train.pixels, index).double().numpy(), train.labels[index]
    noise, drawn = generator(0, "finish").standard_normal((10, 200, 8)), []
    for c in range(10):
        values, axes = np.linalg.eigh(np.cov(z[labels == c].T, bias=True))
        drawn.append(z[labels == c].mean(0) + noise[c] @ axes * values.clip(0) ** 0.5 @ axes.T)
    fit = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=2000))
    fit.fit(np.concatenate(drawn), np.arange(10).repeat(200))
    chances = built.final_model().network.head(torch.tensor(z).float()).softmax(1)
    np.testing.assert_allclose(chances.detach(), fit.predict_proba(z), atol=0.02)


def test_ccvr_never_predicts_a_class_that_nobody_reported():
    mean = torch.tensor([[1.0, 0], [torch.nan] * 2, [-1, 0]])
    products = (mean[:, :, None] * mean[:, None] + torch.diag(torch.tensor([0.1, -0.1]))).flatten(1)
    means, fit = {"mean": mean, "products": products}, partial(fit_head, classes=3)
    head = VirtualEmbeddings(50).finish(means, generator(0, "test"), fit)
    logits = torch.tensor([[3.0, 1], [-3, 1]]) @ head["head.weight"].T + head["head.bias"]
    assert logits.isfinite().all() and logits.argmax(1).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("method=fednova local.optimizer=adam", "needs local.optimizer=sgd"),
        ("method=fedexp +method.terms.extrapolation.weight=2", "would have no effect"),
        ("method=ccvr model.readout=plain", "use one of them"),
        ("method=ccvr model.embedding=2048", "need model.embedding=512 or less"),
        ("method=fedproto transforms=[top_k]", "transforms would have no effect"),
        ("method=fedproto server=adam", "server would have no effect"),
        ("method=fedetf model.embedding=4", "needs model.embedding=10"),
        ("method=fedpcl model.backbone=cnn model.unit_length=false", "unit_length=true"),
        ("method=ditto eval.local_only=true", "leave eval.local_only out"),
        ("method=ditto method.personal_epochs=0", "personal.epochs must be a whole number"),
        ("method=ditto method.stages.shared.terms=[other]", "has no term other"),
        ("method=ditto +method.stages.personal.terms=[cross_entropy]", "no stage lists it"),
        ("method=ditto +method.stages.shared.model=final", "with a shared one"),
        ("method=fedrep +method.stages.head.lr=1", "not lr"),
        ("method=fedrep method.stages.head.only=[tail]", "'tail' fits no layer"),
        ("method=fedrep +method.stages.head.fixed=[head]", "no parameter to train"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(federation, overrides, said):
    with pytest.raises(FedQuadError, match=said):
        federation(*overrides.split())
