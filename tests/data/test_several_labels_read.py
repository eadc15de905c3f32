"""Several labels an image, as people write them, and the cells that only look like several."""

import numpy as np
import pytest
from image_files import load
from table_files import images, save

from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.data.labels import strata, without_small_classes
from fedquad_flwr.errors import FedQuadError

ROWS = [[1, 0], [0, 1], [1, 1], [0, 0]]


@pytest.fixture
def read(tmp_path):
    """The classes and labels of a table, from its headings and the rest of each row."""

    def of(headings, *rows, **settings):
        images(tmp_path, len(rows))
        lines = (f"{i}.png,{row}" for i, row in enumerate(rows))
        table = save(tmp_path / "m.csv", f"Image Index,{headings}", *lines)
        dataset = load(table, test_fraction=0, **settings)
        return dataset.classes, dataset.train.labels.tolist()

    return of


@pytest.mark.parametrize(
    "cells",
    [
        ("Edema", "Lung Mass", "Lung Mass|Edema", "No Finding"),
        ("Edema;", "Lung Mass", " Edema ; Lung  Mass", "none"),
        ("Edema", "Lung Mass", '"Edema, Lung Mass"', "no_finding"),
        ("['Edema']", "['Lung Mass']", "\"['Edema', 'Lung Mass']\"", "[]"),
    ],
)
def test_lists_in_a_cell(read, cells):
    assert read("Finding Labels", *cells) == (("Edema", "Lung Mass"), ROWS)


def test_a_column_for_each_label(read):
    rows = ["F,0,1.0,,", "M,1,,1.0,", "M,1,1.0,-1.0,", "F,0,0.0,0.0,1.0"]
    headings, expected = "View,Sex,Edema,Mass,No Finding", [[1, 0], [0, 1], [1, -1], [0, 0]]
    assert read(headings, *rows) == (("Edema", "Mass"), expected)
    assert read("a,b", "1,-1", "-1,1", "1,1", "-1,-1") == (("a", "b"), ROWS)
    chosen = ColumnsConfig(label="c|a")
    assert read("a,b,c", "1,1,0", "0,1,1", "1,0,1", "0,0,0", columns=chosen) == (("a", "c"), ROWS)
    assert read("a,b", "1,0", "0,1") == (("a", "b"), [0, 1])
    assert read("a,b", "1,0", "0,1", labels="several") == (("a", "b"), ROWS[:2])


def test_one_odd_cell_does_not_cost_a_label_its_column(read):
    rows = ["1,0,1", "0,1,1", "0,0,0"] * 4
    assert read("a,b,c", *rows, "NA,\N{MINUS SIGN}1,1.00E+00")[1][-1] == [-1, -1, 1]
    for odd in ("2", "approx 1", "?"):
        with pytest.raises(FedQuadError, match=r"line 14 has .* under 'b'"):
            read("a,b,c", *rows, f"1,{odd},1")
    with pytest.raises(FedQuadError, match=r"line \d: the label .* line break"):
        read("label", "a", "b", "a|b", '"a\nb"')


def test_a_label_matrix(tmp_path):
    def read(train, test):
        arrays = {"train_labels": np.asfortranarray(train), "test_labels": test}
        pixels = np.arange(8, dtype=np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2)
        np.savez(tmp_path / "a.npz", train_images=pixels[:4], test_images=pixels[4:], **arrays)
        return load(tmp_path / "a.npz").train.labels.tolist()

    one_hot = np.eye(2)[[0, 1, 1, 0]]
    assert read(ROWS, ROWS) == ROWS
    assert read(one_hot, ROWS) == one_hot.tolist()
    assert read(one_hot, one_hot) == [0, 1, 1, 0]


@pytest.mark.parametrize("cells", [("bird|crane", "bird|heron"), ('"mole, odd"', "mole")])
def test_a_class_may_hold_a_bar_or_a_comma(read, cells):
    assert set(read("label", *cells)[0]) == {cell.strip('"') for cell in cells}


def test_what_is_ambiguous_says_how_to_choose(read):
    with pytest.raises(FedQuadError, match=r"'a\|b' one class or several.*data.labels=several"):
        read("label", "a", "a|b")
    assert read("label", "a", "a|b", labels="one") == (("a", "a|b"), [0, 1])
    assert read("label", "a", "a|b", rules=1) == (("a", "a|b"), [0, 1])
    assert read("label", "a", "b", "a|b", "", labels="several") == (("a", "b"), ROWS)
    with pytest.raises(FedQuadError, match="line 5 has no label: write No Finding"):
        read("label", "a", "b", "a|b", "")
    with pytest.raises(FedQuadError, match=r"data\.labels=words"):
        read("label", "a", "b", "a b")
    assert read("label", "a", "b", "a b", "No Finding", labels="words") == (("a", "b"), ROWS)
    with pytest.raises(FedQuadError, match="'Mass' the same as 'mass'"):
        read("label", "Mass", "Edema", "Edema|Mass", "mass")


def test_a_label_that_a_site_lacks_is_absent_from_lists_and_unknown_to_columns(tmp_path):
    images(tmp_path, 3)
    for value, lines in {
        0: ("path,label", "0.png,a", "1.png,c", "2.png,a|c"),
        -1: ("path,a,c", "0.png,1,0", "1.png,0,1", "2.png,1,1"),
    }.items():
        dataset = load(save(tmp_path / "m.csv", *lines), test_fraction=0).relabelled("abc")
        assert dataset.train.labels.tolist() == [[1, value, 0], [0, value, 1], [1, value, 1]]


@pytest.mark.parametrize("seed", range(20))
def test_no_side_of_a_label_is_left_with_a_few_images(seed):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet([0.3, 3, 1], 4)
    labels = np.stack([rng.choice([-1, 0, 1], 80, p=each) for each in chances], 1)
    kept = labels[without_small_classes(labels, 5, 5)]
    counts = np.array([(kept == value).sum(0) for value in (-1, 0, 1)])
    assert not ((counts > 0) & (counts < 5)).any()
    assert without_small_classes(labels.repeat(5, 0), 5, 5).all()


def test_an_image_is_split_by_its_rarest_label():
    assert strata(np.array([[1, 0], [1, 0], [1, 1], [0, -1]])).tolist() == [0, 0, 1, 2]
