from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from fedquad_flwr.objectives import sample_quadruplets
from fedquad_flwr.objectives.sampling import PartnerSampler, epoch_batches


@pytest.mark.parametrize("seed", range(40))
def test_partners_follow_the_rules(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(rng.permutation(50)[: rng.integers(1, 7)], rng.integers(1, 30))
    anchors = rng.permutation(len(labels))[: rng.integers(1, len(labels) + 1)]
    index, valid = PartnerSampler(labels).draw(anchors, rng)
    classes = len(set(labels))
    for a, (p, n1, n2), (first, second) in zip(anchors, index.T, valid.T, strict=True):
        has_positive = (labels == labels[a]).sum() > 1
        assert (first, second) == (has_positive and classes > 1, has_positive and classes > 2)
        assert labels[p] == labels[a] and (p != a) == has_positive
        assert len({labels[a], labels[n1], labels[n2]}) == min(classes, 3)


def test_quadruplets_have_the_papers_distribution():
    """Classes are uniform, however unequal their sizes, and images uniform within them."""
    labels = np.array([5, 2, 5, 7, 9, 2, 5, 9, 9, 9])
    size, draws = Counter(labels), 60_000
    chances = {
        (p, n1, n2): 1 / 2 * 1 / 3 / size[labels[n1]] * 1 / 2 / size[labels[n2]]
        for p in (0, 6)
        for n1 in range(10)
        for n2 in range(10)
        if len({5, labels[n1], labels[n2]}) == 3
    }
    seen = Counter(
        map(tuple, PartnerSampler(labels).draw(np.full(draws, 2), np.random.default_rng(0))[0].T)
    )
    assert set(seen) == set(chances)
    assert (
        chisquare([seen[k] for k in chances], [draws * c for c in chances.values()]).pvalue > 0.01
    )


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("count", [1, 2, 8, 9, 10, 17, 64, 101])
def test_an_epoch_has_every_image_once_and_no_stray_batch_of_one(count, pairs):
    rng = np.random.default_rng(count)
    batches = epoch_batches(rng.integers(5, size=count), 8, pairs, rng)
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert all(len(batch) == 8 for batch in batches[:-1])
    assert min(count, 2) <= len(batches[-1]) <= 9


def test_pairs_give_anchors_a_positive_among_many_classes():
    labels = np.random.default_rng(0).integers(200, size=5000)

    def share(pairs):
        batches = epoch_batches(labels, 128, pairs, np.random.default_rng(1))
        return np.mean([(labels[b] == labels[i]).sum() > 1 for b in batches for i in b])

    assert share(pairs=False) < 0.55 and share(pairs=True) > 0.97


@pytest.mark.parametrize("mining", ["hard", "semihard"])
def test_mining_against_a_plain_loop(mining):
    torch.manual_seed(0)
    z, labels = torch.randn(40, 3), torch.arange(40) % 5
    drawn = sample_quadruplets(z, labels, np.random.default_rng(3))
    mined = sample_quadruplets(z, labels, np.random.default_rng(3), mining)
    assert torch.equal(drawn.partners[0], mined.partners[0])
    for a in range(40):
        near = (z[a] - drawn.partners[0, a]).norm()
        for role in (1, 2):
            kind = labels[(z == drawn.partners[role, a]).all(1)]
            ranked = sorted(z[labels == kind], key=lambda row, a=a: (row - z[a]).norm())
            beyond = [row for row in ranked if (row - z[a]).norm() > near] or ranked[-1:]
            assert torch.equal(mined.partners[role, a], (ranked if mining == "hard" else beyond)[0])
