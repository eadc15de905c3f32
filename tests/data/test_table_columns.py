"""Which column is the split, the group and the label, and which labels are none."""

import random

import numpy as np
import pytest
from image_files import load, rows
from table_files import images, listed, listing, save

from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.data.readers.sources import own_source
from fedquad_flwr.errors import FedQuadError


@pytest.fixture
def table(tmp_path):
    images(tmp_path, 24)

    def table(header, cells, count=24):
        lines = (f"{i}.png,{cells(i)}" for i in range(count))
        return save(tmp_path / "m.csv", f"path,{header}", *lines)

    return table


def test_a_split_is_known_by_its_values(table):
    for heading, train, test in [
        ("data set", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("x", "training_set", "hold-out"),
        ("group", "TRAIN", "Testing"),
        ("Aufteilung", "Trainingsdaten", "Testdaten"),
        ("source", "cars_train", "cars_test"),
        ("is_train", "1", "0"),
        ("isTest", "FALSE", "TRUE"),
    ]:
        found = listing(table(f"label,{heading}", lambda i: f"a,{[train, test][i % 2]}"))  # noqa: B023
        assert found.splits == ["train", "test"] * 12 and not found.groups, heading


def test_a_doubtful_split_stops(table):
    for header, cells, cause in [
        ("label,partition", lambda i: f"a,{i % 3}", "'0', not train"),
        ("label,use", lambda i: f"a,{['train', 'test', 'spare'][i % 3]}", "line 4.*'spare'"),
        ("label,x", lambda i: ["a,test", "a,"][i % 2], "line 3: the split is missing"),
        ("label,x,y", lambda i: ["a,train,test", "a,test,train"][i % 2], "could each be the split"),
        ("label,site", lambda i: ["a,train", "a,test"][i % 2], "site is the name of a split"),
        ("class", lambda i: ["train", "test"][i % 2], "label is the name of a split"),
    ]:
        with pytest.raises(FedQuadError, match=cause) as refusal:
            listing(table(header, cells))
        assert "data.columns.split" in str(refusal.value)


def test_other_columns_are_not_taken_for_a_split_or_a_group(table):
    def cells(i):
        return (
            f"{i % 2},{['car', 'train'][i % 2]},{i % 5},{20 + i % 6},{'LR'[i // 12]},{i},c{i % 2}"
        )

    found = listing(table("label,vehicle,fold,patient age,eye,image_id,class_code", cells))
    assert set(found.splits) == {"train"} and found.groups is None


def test_the_images_folders_give_the_split_where_no_column_does(tmp_path):
    images(tmp_path, 1, "Train/{}.png")
    images(tmp_path, 1, "test_images/{}.png", start=1)
    path = save(tmp_path / "m.csv", "path,label", "Train/0.png,a", "test_images/1.png,a")
    assert listing(path).splits == ["train", "test"]
    assert listing(path, split="none").splits == listing(path, rules=1).splits == ["train"] * 2


def test_no_lesion_or_patient_is_on_both_sides(table):
    rng = random.Random(0)
    headings = ["lesion_id", "Patient No", "PatientID", "case #", "MRN", "StudyInstanceUID"]
    for heading in [*headings, "id_paciente", "Patienten-Nr.", "slide", "anon_subject_id"]:
        owner = [rng.randrange(8) for _ in range(24)]
        data = load(table(f"label,{heading}", lambda i: f"{owner[i] % 2},{owner[i]}"))  # noqa: B023
        train, test = ({owner[i] for i, _ in rows(data, each)} for each in ("train", "test"))
        assert test and not train & test, heading


def test_lesions_stay_with_their_patient(table):
    for lesion in (lambda i: i // 2, lambda i: i % 2):  # numbered overall, or for each patient
        path = table("label,lesion_id,patient_no", lambda i: f"a,{lesion(i)},{i // 4}")  # noqa: B023
        assert listing(path).groups == [str(i // 4) for i in range(24)]


def test_a_column_that_could_be_a_group_stops(table):
    names = ["Ada", "Bo", "Cy", "Di", "Ed", "Flo"]
    for heading, value in [
        ("tree_id", lambda i: i // 3),
        ("Tier", lambda i: f"K{i // 3:03}"),
        ("cow", lambda i: 100 + i % 8),
        ("who", lambda i: names[i % 6]),
    ]:
        path = table(f"label,{heading}", lambda i: f"{i % 2},{value(i)}")  # noqa: B023
        with pytest.raises(FedQuadError, match=rf"{heading}.*data\.columns\.group"):
            listing(path)
        assert listing(path, group=heading).groups == [str(value(i)) for i in range(24)]
        assert listing(path, group="none").groups is listing(path, rules=1).groups is None


def test_images_without_a_group_stand_alone_only_when_asked(table):
    path = table("label,lesion_id", lambda i: "a," + ("L" if i < 2 else ""), count=4)
    with pytest.raises(FedQuadError, match=r"line 4 has no group.*data\.columns\.group"):
        listing(path)
    first, second, *others = listing(path, group="lesion_id").groups
    assert first == second and len({first, *others}) == 3


@pytest.mark.parametrize("label", ["null", "None", "na", "N.A.", "<NA>", "#NULL!", "--", "[]"])
def test_a_missing_label_is_no_class(table, tmp_path, label):
    with pytest.raises(FedQuadError, match=r"line 4 has no label \(it says"):
        listing(table("label", lambda i: ["a", "b", label][i], count=3))
    labels = np.array(["a", "b", label])
    np.savez(tmp_path / "a.npz", train_images=np.zeros((3, 4, 4), np.uint8), train_labels=labels)
    with pytest.raises(FedQuadError, match="have no label"):
        listing(tmp_path / "a.npz")


def test_several_labels_are_no_class(table):
    def labelled(third, **settings):
        names = ["leaf spot", "mould", f'"{third}"']
        return listing(table("labels", names.__getitem__, count=3), **settings).labels[2]

    for gap in (" ", "+", " & ", "/", " and "):
        with pytest.raises(FedQuadError, match="several labels"):
            labelled(f"mould{gap}leaf spot")
    for third in ("mould;rust", "[3, 12]", "0 1 1"):
        with pytest.raises(FedQuadError, match="several labels"):
            labelled(third)
    for third in ("grey mould", "mould, severe", "leaf", "nanometre", "test tube", "train"):
        assert labelled(third) == third
    assert labelled("mould leaf spot", rules=1) == "mould leaf spot"


def test_one_hot_columns(table):
    cells = ["1.0,0.0,0", "0.0,1.0,0", "0,0,1"]
    found = listed(table("train,target,Unlabeled", cells.__getitem__, count=3))
    assert found == [("0.png", "train", "train"), ("1.png", "target", "train")]
    for last, cause in (("1,1", "1 under 'a', 'b'"), ("0,0", "1 under no class")):
        path = table("a,b", (["1,0", "0,1", last] + ["1,0"] * 21).__getitem__)
        with pytest.raises(FedQuadError, match=f"line 4 has a {cause}.*data.labels=several"):
            listing(path)
        assert listing(path, label="a").labels[:3] == ["1", "0", last[0]]


def test_unusual_headings_are_named_by_the_user(table):
    path = table("Befund,label,Klinik", lambda i: f"b{i},wrong,k{i}", count=2)
    found = listing(path, label="befund", site="Klinik")
    assert (found.labels, found.sites) == (["b0", "b1"], ["k0", "k1"])
    with pytest.raises(FedQuadError, match=r"data\.columns\.site='Ort' must be one of .*'Klinik'"):
        listing(path, site="Ort")
    scored = own_source(path, 1, ColumnsConfig(label="Befund", site="Ort")).read()
    assert (scored.labels, scored.sites) == (["b0", "b1"], None)
    with pytest.raises(FedQuadError, match=r"'caption'.*data\.columns\.label"):
        listing(table("caption", lambda i: f"photo {i}"))
