"""Made-up tables in the layouts of public radiology data sets."""

import numpy as np
import pytest
from dicom_files import write_dicom
from image_files import load
from table_files import images, listing, save

from fedquad_flwr.errors import FedQuadError

ROWS = [[1, 0], [0, 1], [1, 1], [0, 0]]


def read(table, **settings):
    dataset = load(table, test_fraction=0, **settings)
    assert dataset.train.pixels[:, 0, 0, 0].tolist() == list(range(len(dataset.train)))
    return dataset.classes, dataset.train.labels.tolist()


def scans(root, count, pattern):
    for level in range(count):
        write_dicom(root / pattern.format(level), np.full((4, 4), level, np.uint8))


def test_chestx_ray14_has_its_split_in_two_lists(tmp_path):
    images(tmp_path, 4, "images_001/images/0{}_000.png")
    cells = ("Edema", "Mass", "Edema|Mass", "No Finding")
    rows = (f"0{i}_000.png,{cell},0,{i},58,M" for i, cell in enumerate(cells))
    heading = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
    table = save(tmp_path / "Data_Entry_2017.csv", heading, *rows)
    save(tmp_path / "train_val_list.txt", "00_000.png", "01_000.png", "03_000.png", "99_000.png")
    assert read(table) == (("Edema", "Mass"), ROWS)
    tabs = table.read_text().replace(",", "\t").replace("Patient Age", "Size[Width,Height]")
    assert read(save(tmp_path / "tabs.tsv", tabs)) == (("Edema", "Mass"), ROWS)
    save(tmp_path / "test_list.txt", "02_000.png\r", "")
    assert listing(table).splits == ["train", "train", "test", "train"]
    save(tmp_path / "test_list.txt", "02_000.png", "03_000.png")
    with pytest.raises(FedQuadError, match=r"'03_000\.png' are in more than one"):
        listing(table)
    assert listing(table, split="none").splits == ["train"] * 4
    save(tmp_path / "train_val_list.txt", "00_000.png")
    with pytest.raises(FedQuadError, match=r"'01_000\.png' are in none"):
        listing(table)


def test_chexpert_names_its_patients_in_paths_alone(tmp_path):
    rows = ["Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pleural Effusion"]
    for i, marks in enumerate([",1.0,", ",-1.0,1.0", ",1.0,1.0", "1.0,0.0,"]):
        path = f"CheXpert/train/patient0{i // 2}/study{i}/view1_frontal.png"
        images(tmp_path, 1, path, start=i)
        rows.append(f"{path},Male,68,Frontal,AP,{marks}")
    table = save(tmp_path / "CheXpert/train.csv", *rows)
    assert read(table) == (("Edema", "Pleural Effusion"), [[1, 0], [-1, 1], [1, 1], [0, 0]])
    assert listing(table).groups == ["patient00", "patient00", "patient01", "patient01"]
    assert listing(table, group="none").groups is None


def test_rsna_pneumonia_has_a_row_for_each_box(tmp_path):
    scans(tmp_path, 3, "stage_2_train_images/a{}f.dcm")
    rows = ("a0f,,,,,0", "a1f,26.0,15.0,21.0,37.0,1", "a1f,56.0,15.0,25.0,45.0,1", "a2f,,,,,0")
    table = save(tmp_path / "stage_2_train_labels.csv", "patientId,x,y,width,height,Target", *rows)
    assert read(table) == (("0", "1"), [0, 1, 0])


def test_rsna_haemorrhage_has_a_row_for_each_image_and_label(tmp_path):
    scans(tmp_path, 4, "stage_2_train/ID_{}e.dcm")
    names = ("epidural", "subdural")
    rows = [f"ID_{i}e_{names[j]},{mark}" for (i, j), mark in np.ndenumerate(ROWS)]
    table = save(tmp_path / "stage_2_train.csv", "ID,Label", *rows, rows[0])
    assert read(table) == (names, ROWS)
    assert read(save(table, "ID,Label", *rows[:-1]))[1][-1] == [0, -1]
    with pytest.raises(FedQuadError, match="line 10 and an earlier one differ"):
        read(save(table, "ID,Label", *rows, "ID_0e_epidural,0"))


def test_a_row_for_each_finding(tmp_path):
    images(tmp_path, 4)
    rows = ["0,Edema", "1,Mass", "2,Mass", "1,No finding", "2,Edema", "3,No finding", "2,Mass"]
    boxes = (f"{row},R{i},1,2,{i},4" for i, row in enumerate(rows))
    table = save(tmp_path / "m.csv", "image_id,class_name,rad_id,x_min,y_min,x_max,y_max", *boxes)
    assert read(table) == (("Edema", "Mass"), ROWS)
    save(table, "image,label", *rows)
    assert read(table, labels="several") == (("Edema", "Mass"), ROWS)
    with pytest.raises(FedQuadError, match=r"lines 3 and 5 both list.*data\.labels=several"):
        read(table)
    save(table, "image,label,split", "0,Edema,train", "0,Mass,test", "1,Mass,train")
    with pytest.raises(FedQuadError, match="lines 2 and 3 both list"):
        read(table, labels="several")
