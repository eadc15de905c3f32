import numpy as np
import pytest
from image_files import load, rows, write

from fedquad_flwr.errors import FedQuadError

CLEAN = "path,label,split\nimg/0.png,bénin,train\nimg/1.png,7,train\nimg/2.png,7,test\n"


@pytest.fixture
def read(tmp_path):
    for level in range(60):
        write(tmp_path / f"img/{level}.png", level, side=4)

    def read(content):
        path = tmp_path / "list.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


def test_what_spreadsheets_save_reads_like_a_clean_file(read):
    variants = [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Our scans, 2024\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", " , ").replace("/", "\\"),
        CLEAN.replace("path,label,split", '"File Name","Class","SPLIT"').replace("test", "Test"),
        CLEAN.replace(",7,test", ",7.0,test").replace("é", "e\u0301"),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    ]
    for content in variants:
        data = read(content)
        assert rows(data, "train") == [(0, "bénin"), (1, "7")], content
        assert rows(data, "test") == [(2, "7")], content


def test_what_is_unclear_is_refused_with_its_cause(read):
    causes = {
        CLEAN.encode() + "img/3.png,bénin,train".encode("cp1252"): "line 5 .* mixes encodings",
        "img/0.png,a,x\nimg/1.png,b,y\n": "'2', '3' could each be the label",
        "path,label\n": "no rows",
        CLEAN + "img/3.png,,test": "line 5 has no label",
        CLEAN + "img/3.png,#N/A,train": "line 5 has no label",
        CLEAN + "img/3.png,7,extra": "'extra', not train",
        CLEAN + "img/3.png,Bénin,train": "'Bénin' the same as 'bénin'",
        CLEAN + "img/3.png,007,train": "'007' the same as '7'",
        CLEAN + "img/3.png,8|bénin,train": "one class or several labels",
        CLEAN + "./img/0.png,7,train": "lines 2 and 5 .* one row",
        CLEAN + "img/x.png,7,train\nimg/y.png,7,train": r"(?s)x\.png.*y\.png",
        "path,label\nimg/0.png,mole, atypical\n": "line 2 has more cells",
        'path,label\nimg/0.png,"a\nimg/1.png,b\n': "line 2.*quote left open",
        "path,label,label\nimg/0.png,a,b\n": "could each be the label",
        "path,label,group\nimg/0.png,a,1 001\nimg/1.png,a,1001": "group '1 001' the same as",
    }
    for content, cause in causes.items():
        with pytest.raises(FedQuadError, match=cause):
            read(content)


def manifest(header, cells, images=range(60)):
    return "\n".join([f"path,{header}", *(f"img/{i}.png,{cells(i)}" for i in images)])


def test_a_patient_is_never_cut_even_across_sites(read):
    data = read(manifest("label,site,Patient ID", lambda i: f"{i % 2},s{i % 3},p{i // 4}"))
    train, test = ({level // 4 for level, _ in rows(data, each)} for each in ("train", "test"))
    assert test and not train & test and len(train | test) == 15


def test_a_held_out_split_follows_the_groups_of_a_given_one(read):
    def cells(i):
        return f"a,s{i // 30},p{i % 30},{'test' if i >= 55 else 'train'}"

    data = read(manifest("label,site,group,split", cells))
    assert [level for level, _ in rows(data, "test")] == [*range(25, 30), *range(55, 60)]


def test_a_given_split_that_cuts_a_group_is_reported(read, said):
    read(manifest("label,group,split", lambda i: f"a,p,{['train', 'test'][i % 2]}"))
    assert "1 groups in both train and test" in said.text


def test_a_site_s_own_rows_give_the_same_split(read):
    def cells(i):
        return f"{i % 5 if i % 2 else 3},s{i % 2},p{i // 6}-{i % 2}"

    whole = read(manifest("label,site,group", cells))
    alone = read(manifest("label,site,group", cells, range(1, 60, 2)))
    for part, pooled in ((alone.train, whole.train), (alone.test, whole.test)):
        assert len(part) and np.array_equal(part.pixels, pooled.pixels[pooled.sites == 1])
