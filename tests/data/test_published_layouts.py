"""Miniatures in the layouts of published data sets, and how a table's images are found."""

import json

import pytest
from image_files import fill, write
from table_files import images, listed, listing, save

from fedquad_flwr.errors import FedQuadError


def test_ham10000(tmp_path):
    images(tmp_path, 2, "HAM10000_images_part_1/ISIC_{}.jpg")
    images(tmp_path, 1, "HAM10000_images_part_2/ISIC_{}.jpg", start=2)
    path = save(
        tmp_path / "HAM10000_metadata",
        "lesion_id,image_id,dx,dx_type,age,dataset",
        *(f"HAM_{i // 2},ISIC_{i},{'nv' if i < 2 else 'mel'},histo,,vidir" for i in range(3)),
    )
    for given in (path, tmp_path):
        found = listing(given)
        assert (found.labels, found.groups) == (["nv", "nv", "mel"], ["HAM_0", "HAM_0", "HAM_1"])
        assert listed(given)[2][0] == "HAM10000_images_part_2/ISIC_2.jpg"


def test_aptos_whose_test_images_have_no_labels(tmp_path):
    images(tmp_path, 2, "train_images/0e{}.png")
    images(tmp_path, 2, "test_images/0e{}.png", start=1)
    path = save(tmp_path / "train.csv", "id_code,diagnosis", "0e0,2", "0e1,4")
    save(tmp_path / "test.csv", "id_code", "0e1", "0e2")
    save(tmp_path / "sample_submission.csv", "id_code,diagnosis", "0e1,0", "0e2,0")
    expected = [("train_images/0e0.png", "2", "train"), ("train_images/0e1.png", "4", "train")]
    assert listed(path) == listed(tmp_path) == expected


def test_flamby_s_isic(tmp_path):
    images(tmp_path, 2, "ISIC_2019_Training_Input/ISIC_{}.jpg")
    path = save(
        tmp_path / "train_test_split",
        "image,MEL,NV,UNK,target,center,fold,fold2",
        "ISIC_0,0.0,1.0,0.0,1,0,train,train_0",
        "ISIC_1,1.0,0.0,0.0,0,5,test,test_5",
    )
    found = listing(path, site="center")
    assert (found.labels, found.sites, found.splits) == (["1", "0"], ["0", "5"], ["train", "test"])


def test_roboflow_and_hugging_face(tmp_path):
    for i, folder in enumerate(("train", "valid", "test")):
        write(tmp_path / "robo" / folder / "a.rf.jpg", i)
        save(
            tmp_path / "robo" / folder / "_classes.csv", "filename, cat, sea lion", "a.rf.jpg, 0, 1"
        )
        write(tmp_path / "hf/data" / folder / "a.rf.jpg", i)
        record = {"file_name": "a.rf.jpg", "label": ["sea lion"], "objects": {"box": [1, 2]}}
        save(tmp_path / "hf/data" / folder / "metadata.jsonl", json.dumps(record))
    save(tmp_path / "robo/README.roboflow.txt", "Cats - v2", "", "Exported on a Monday, at noon")
    splits = {"test": "test", "train": "train", "valid": "val"}
    for root, inner in (("robo", ""), ("hf", "data/")):
        expected = [
            (f"{inner}{name}/a.rf.jpg", "sea lion", split) for name, split in splits.items()
        ]
        assert listed(tmp_path / root) == expected


def test_an_office_home_list_from_another_machine(tmp_path):
    fill(tmp_path / "OfficeHome", {"Art/Alarm Clock": 2, "Real World/Alarm Clock": 2})
    lines = (f"/data/office-home/images/Real_World/Alarm Clock/{i}.png {i + 7}" for i in range(2))
    assert listed(save(tmp_path / "Real_World.txt", *lines)) == [
        (f"OfficeHome/Real World/Alarm Clock/{i}.png", str(i + 7), "train") for i in range(2)
    ]


def test_a_list_whose_first_image_is_missing_loses_no_row(tmp_path):
    images(tmp_path, 2, "img{}.png", start=1)
    path = save(tmp_path / "m.txt", "img0 a", "img1 a", "img2 b")
    assert [row[0] for row in listed(path)] == ["img0", "img1.png", "img2.png"]


def test_the_path_is_the_column_that_names_files(tmp_path):
    images(tmp_path, 3, "scans/00{}.PNG")  # a spreadsheet has dropped the zeros
    path = save(tmp_path / "m.csv", ",Nummer,class", "0,2,1", "1,0,1", "2,1,0")
    assert [row[0] for row in listed(path)] == [f"scans/00{i}.PNG" for i in (2, 0, 1)]


def test_files_of_one_name_are_told_apart_or_asked_about(tmp_path):
    fill(tmp_path, {"x/cat": 1, "x/dog": 1})
    path = save(tmp_path / "m.csv", "file,label", "0.png,dog", "0.png,cat")
    assert [row[0] for row in listed(path)] == ["x/dog/0.png", "x/cat/0.png"]
    with pytest.raises(FedQuadError, match=r"'0' could be .*cat.*dog.*data\.images"):
        listed(save(path, "file,label", "0,bird"))
    assert listed(path, images=tmp_path / "x/dog") == [("x/dog/0.png", "bird", "train")]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    fill(tmp_path, {"test/cat": 3, "a": 3, "b": 2})
    path = save(tmp_path / "m.csv", "path,label", *(f"train/cat/{i}.png,cat" for i in range(3)))
    with pytest.raises(FedQuadError, match="its images are not"):
        listed(path)
    save(path, "path,label", *(f"b/{i}.png,cat" for i in range(3)))
    assert listed(path)[2][0] == "b/2.png"


def test_a_wrong_root_gets_one_short_line(tmp_path):
    path = save(tmp_path / "m.csv", "path,label", *(f"scans/{i}.png,a" for i in range(5000)))
    with pytest.raises(FedQuadError, match=r"images are not at or under.*4,997 more") as refusal:
        listing(path)
    assert len(str(refusal.value)) < 2 * len(str(path)) + 200


def test_class_folders_beside_a_table(tmp_path):
    fill(tmp_path, {"cat": 1, "dog": 1})
    save(tmp_path / "notes.csv", "path,label", "cat/0.png,blurred")
    assert listing(tmp_path).labels == ["cat", "dog"]
    save(tmp_path / "notes.csv", "path,label,patient", "cat/0.png,cat,p", "dog/0.png,dog,p")
    assert listing(tmp_path).groups == ["p", "p"] and listing(tmp_path, rules=1).groups is None
    save(tmp_path / "notes.csv", "path,label", "cat/0.png,ill", "dog/0.png,ill")
    with pytest.raises(FedQuadError, match="different labels"):
        listing(tmp_path)


def test_tables_in_a_folder_beside_the_images(tmp_path):
    images(tmp_path, 2, "photos/{}.png")
    train = save(tmp_path / "lists/train.txt", "photos/0.png a")
    save(tmp_path / "lists/test.txt", "photos/1.png a")
    save(tmp_path / "notes.txt", "Taken in May.", "0.png is dark.", "The rest are fine.", "Ada")
    assert listed(tmp_path) == [("photos/1.png", "a", "test"), ("photos/0.png", "a", "train")]
    assert list(listing(train).pictures()) == [str(tmp_path / "photos/0.png")]


def test_spaces_in_a_list_part_columns_or_words(tmp_path):
    images(tmp_path, 2)
    path = tmp_path / "m.txt"
    assert listing(save(path, "0.png basal cell", "1.png mole")).labels == ["basal cell", "mole"]
    found = listed(save(path, "0.png cat train", "1.png dog test"))
    assert found == [("0.png", "cat", "train"), ("1.png", "dog", "test")]
    with pytest.raises(FedQuadError, match="'2', '3' could each be the label"):
        listing(save(path, "0.png 5 0", "1.png 6 2"))
    assert listing(path, label="2", site="3").sites == ["0", "2"]


def test_many_classes_with_the_same_file_names(tmp_path):
    fill(tmp_path / "x", {f"c{i}": 1 for i in range(30)})
    expected = [(f"x/c{i}/0.png", f"c{i}", "train") for i in range(30)]
    for cell in ("0", "c{}/0.png", "D:\\scans\\C{}\\0.PNG"):
        lines = (f"{cell.format(i)},c{i}" for i in range(30))
        assert listed(save(tmp_path / "m.csv", "file,label", *lines)) == expected


def test_column_settings_without_a_manifest_are_refused(tmp_path):
    with pytest.raises(FedQuadError, match="holds no manifest"):
        listing(fill(tmp_path, {"a": 1, "b": 1}), group="patient")
