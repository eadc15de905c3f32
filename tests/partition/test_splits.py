from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedquad_flwr.config.schema import Config, EvalConfig, PartitionConfig
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.data.splits.partition_file import SavedSplit, save_split
from fedquad_flwr.errors import FedQuadError


def dataset(images=1000, classes=10, sites=0):
    index = np.arange(images)
    train = Images(
        np.zeros((images, 1, 1, 1), np.uint8),
        index % classes,
        sites=index * sites // images if sites else None,
        groups=index // 4 if sites else None,
    )
    names = tuple(map(str, range(classes)))
    return Dataset(Path(), names, tuple("abc"[:sites]), train, train, np.ones((3, 1), np.int64))


def split(data, clients=None, seed=0, validation=0.0, **partition):
    cfg = Config(
        clients=clients,
        seed=seed,
        partition=PartitionConfig(**partition),
        eval=EvalConfig(validation=validation),
    )
    return split_clients(cfg, data)


@pytest.mark.parametrize("name", ["dirichlet", "iid", "classes", "quantity"])
@pytest.mark.parametrize(("clients", "alpha"), [(5, 0.001), (7, 0.5), (2000, 0.01), (30, 1e9)])
@pytest.mark.parametrize("validation", [0, 0.1])
def test_every_image_has_exactly_one_place(name, clients, alpha, validation):
    data = dataset()
    made = split(data, clients, 1, validation, name=name, alpha=alpha)
    assert sorted(np.concatenate([*made.clients, made.validation])) == list(range(1000))
    assert len(made.validation) == 1000 * validation
    assert made.sizes.tolist() == [len(index) for index in made.clients]
    for index, counts in zip(made.clients, made.counts, strict=True):
        assert index.tolist() == sorted(index)
        assert counts.tolist() == np.bincount(data.train.labels[index], minlength=10).tolist()


def test_the_seed_alone_decides_and_infinite_alpha_is_iid():
    data = dataset(1003)
    assert np.array_equal(split(data).owners, split(data).owners)
    assert not np.array_equal(split(data).owners, split(data, seed=1).owners)
    assert np.array_equal(split(data, alpha=np.inf).owners, split(data, name="iid").owners)
    assert sorted(split(data, name="iid").sizes) == [100] * 7 + [101] * 3


@pytest.mark.parametrize("alpha", [0.001, 0.3, 5])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    shares = split(dataset(200_000, 500), 4, alpha=alpha).counts / 400
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.1)


def test_rounding_favours_no_client():
    sizes = split(dataset(3000, 1000), 10, alpha=50).sizes  # each share is 0.3 of an image
    assert np.abs(sizes - 300).max() < 55


@pytest.mark.parametrize(("clients", "each"), [(5, 2), (4, 3), (23, 7), (9, 10), (40, 9), (10, 1)])
def test_each_client_gets_its_number_of_classes(clients, each):
    held = split(dataset(), clients, name="classes", classes_per_client=each).counts > 0
    assert held.sum(1).tolist() == [each] * clients
    assert np.ptp(held.sum(0)) <= 1


def test_quantity_skews_sizes_but_not_labels():
    made = split(dataset(50_000), 5, name="quantity", alpha=1)
    assert made.sizes.max() > 2 * made.sizes.min()
    assert made.counts[made.sizes.argmax()] / made.sizes.max() == pytest.approx(0.1, abs=0.01)


def test_sites_are_the_clients_unless_pooled_on_purpose():
    data = dataset(1200, sites=3)
    assert np.array_equal(split(data).owners, data.train.sites)
    assert np.array_equal(split(data, 3, name="sites").owners, data.train.sites)
    with pytest.raises(FedQuadError, match=r"3 sites.*partition=pooled"):
        split(data, 10)
    assert len(split(data, 10, name="pooled").clients) == 10


def test_validation_takes_whole_groups_from_every_site():
    data = dataset(1200, sites=3)
    made = split(data, validation=0.2)
    assert made.sizes == pytest.approx([320] * 3, abs=20)
    assert not set(data.train.groups[made.validation]) & set(data.train.groups[made.train])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 1_000_001}, "1,000,000"),
        ({"alpha": 0.0}, "alpha"),
        ({"alpha": np.nan}, "alpha"),
        ({"name": "classes", "clients": 2}, "from 5 to 10"),
        ({"name": "sites"}, "split by site"),
        ({"name": "saved"}, "partition.path"),
        ({"name": "saved", "path": __file__}, "not a split"),
    ],
)
def test_impossible_splits_are_refused(settings, message):
    with pytest.raises(FedQuadError, match=message):
        split(dataset(), **settings)


def test_a_saved_split_fits_only_its_data_clients_and_validation(tmp_path):
    data = dataset()
    made = split(data, 7, validation=0.1)
    save_split(tmp_path / "split.npz", SavedSplit(made.owners, 7, 0.1, False, 2), data)
    saved = {"name": "saved", "path": str(tmp_path)}
    assert np.array_equal(split(data, None, 5, 0.1, **saved).owners, made.owners)
    with pytest.raises(FedQuadError, match="split for 7"):
        split(data, 8, 0, 0.1, **saved)
    with pytest.raises(FedQuadError, match=r"eval.validation=0.1"):
        split(data, **saved)
    with pytest.raises(FedQuadError, match="other data"):
        split(replace(data, moments=data.moments + 1), 7, 0, 0.1, **saved)
