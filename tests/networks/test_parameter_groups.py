"""Local and frozen layers: FedPer and FedBN against plain loops, and what such a run ships."""

import copy

import pytest
import torch
from safetensors.torch import load
from torch.nn.functional import cross_entropy

from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.runs.model_file import read_spec
from fedquad_flwr.runs.preflight import preflight

# No ReLU or pooling, at whose kinks rounding would let two ways of training part.
SMOOTH = ("model.backbone=odd_nets.Smooth", "eval.scores=[head]", "runtime.precision=fp32")
SGD = ("local.optimizer=sgd", "local.lr=0.05", "local.momentum=0", "local.weight_decay=0")


def mean(models, sizes):
    return {
        key: sum(size * each[key] for each, size in zip(models, sizes, strict=True)) / sum(sizes)
        for key in models[0]
    }


@pytest.mark.parametrize(
    ("method", "local", "mu"),
    [
        ("method=fedper", "head.", 0),
        ("method=fedbn", "backbone.norm.", 0),
        ("method=fedprox method.mu=3 +method.parameters.local=[*.norm]", "backbone.norm.", 3),
    ],
)
def test_against_a_plain_loop(federation, method, local, mu):
    """Algorithms 1 and 2 of FedPer, and Algorithm 1 of FedBN: each client keeps a model, trains
    all of it, and has all but its local layers replaced by the clients' mean."""
    settings = ("clients=4", "participation=0.75", "rounds=3", "local.batch_size=2000", "seed=3")
    ours = federation(*method.split(), *SMOOTH, *SGD, *settings, "model.bn_momentum=0.1", rounds=3)
    split, start = ours.population.split, initial_network(ours.population.spec, 3)
    models, shared = [copy.deepcopy(start) for _ in range(4)], {}
    for line in ours.lines:
        for client in line["clients"]:
            model, rows = models[client], split.clients[client]
            model.load_state_dict(shared, strict=False)
            anchor = {k: p.detach().clone() for k, p in model.named_parameters() if local not in k}
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            for _ in range(2):
                logits = model.head(model(torch.tensor(split.dataset.train.pixels[rows])))
                loss = cross_entropy(logits, torch.tensor(split.dataset.train.labels[rows]).long())
                drift = sum((model.get_parameter(k) - p).square().sum() for k, p in anchor.items())
                optimizer.zero_grad()
                (loss + mu / 2 * drift).backward()
                optimizer.step()
        whole = mean(
            [models[c].state_dict() for c in line["clients"]], split.sizes[line["clients"]]
        )
        shared = {key: value for key, value in whole.items() if local not in key}

    def agree(network, expected):
        for key, value in network.state_dict().items():
            wanted = expected[key] if value.is_floating_point() else expected[key].float().round()
            torch.testing.assert_close(value.float(), wanted, msg=key)

    agree(ours.final_model().network, whole)
    assert sum(map(len, ours.state.weights.values())) == sum(map(torch.numel, shared.values()))
    for client, state in ours.client_states.items():
        ours.replica.load(ours.state.weights | state)
        agree(ours.replica.network, models[client].state_dict() | shared)


def test_local_layers_resume_to_the_same_bits_and_only_the_end_is_scored(drive):
    settings = ("method=fedbn", "clients=60", "local.keep_optimizer=true", *SMOOTH)
    whole, first = drive(*settings, "rounds=6"), drive(*settings, "rounds=3")
    assert drive(f"resume={first.path}", "rounds=6").model == whole.model
    assert ["accuracy" in line for line in whole.lines] == [False] * 5 + [True]
    assert whole.summary["personal_accuracy"] == first.summary["personal_accuracy"] > 0
    assert whole.summary["bytes"]["up"] > sum(line["bytes"]["up"] for line in whole.lines)


def test_the_read_out_and_whitening_work_with_local_layers(drive):
    local = ("+method.parameters.local=[head,BatchNorm]", "eval.validation=0.1", "partition=iid")
    run = drive("method=fedquad_plus", *local, "eval.scores=[head]", "participation=0.2")
    assert run.summary["accuracy"]["head"] > 85 and run.summary["validation"] > 85


def test_frozen_layers_keep_the_seeds_weights_and_never_travel(drive):
    frozen = ("backbone.conv1", "backbone.norm1", "backbone.conv3")
    run = drive(f"+method.parameters.frozen=[{','.join(frozen)}]", "seed=2", "eval.scores=[head]")
    start = initial_network(read_spec(run.path / "model.safetensors"), 2).state_dict()
    same = {key for key, value in start.items() if value.equal(load(run.model)[key])}
    assert same == {key for key in start if key.startswith(frozen)}
    line, values = run.lines[0], sum(start[key].numel() for key in start.keys() - same)
    assert line["bytes"]["down"] == 4 * values * len(line["clients"])


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("method=fedbn model.backbone=odd_nets.Plain", "'BatchNorm' fits no layer.*backbone.conv"),
        ("method=fedbn model.frozen=true", "all that 'BatchNorm' fits is frozen"),
        ("method=triplet +method.parameters.local=[BatchNorm]", "needs a method with a head"),
        ("method=fedper eval.patience=2 eval.validation=0.1", "eval.patience"),
        ("method=fedper eval.local_only=true", "eval.local_only"),
        ("+method.parameters.local=[*]", "no parameter to share"),
        ("+method.parameters.locale=[head]", "method.parameters must be"),
        ("+method.parameters.local=head", "method.parameters must be"),
        ("method=fedquad_plus +method.parameters.frozen=[Conv2d]", "model.whiten"),
        ("model.readout=plain +method.parameters.frozen=[head]", "model.readout"),
    ],
)
def test_bad_pairings_are_refused_before_ray_starts(overrides, error):
    with pytest.raises(FedQuadError, match=error):
        preflight(Job(compose(overrides.split()), overrides.split()))
