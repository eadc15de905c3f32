"""However a table is saved, it gives the same rows."""

import csv
import io
import json
import random
import zipfile

import openpyxl
import pytest
from image_files import write
from table_files import images, listed, listing, save

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference.inputs import pictures

HEADER = ("path", "label", "split")
ROWS = [("0.png", "bénin", "train"), ("1.png", "7", "train"), ("2.png", "très grave", "test")]
TYPED = [HEADER, *((path, int(y) if y.isdigit() else y, split) for path, y, split in ROWS)]


@pytest.fixture(autouse=True)
def files(tmp_path):
    images(tmp_path, 6)


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def marked_up(row, cell):
    return "".join(row.format("".join(map(cell.format, each))) for each in TYPED)


def open_document():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    row = (
        '<table:table-row>{}<table:table-cell table:number-columns-repeated="9"/></table:table-row>'
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    return (
        f'<?xml version="1.0"?><office:document-content {spaces}><office:body><office:spreadsheet>'
        f'<table:table table:name="a">{marked_up(row, cell)}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )


def test_text_in_any_encoding_and_with_any_delimiter(tmp_path):
    path = tmp_path / "m.csv"
    for encoding in ("cp1252", "mac-roman", "cp850", "cp437", "utf-16", "utf-16-be", "utf-8-sig"):
        for delimiter, ending in zip(",;\t", ("\r\n", "\r", "\n"), strict=True):
            text = delimited(TYPED, delimiter=delimiter, lineterminator=ending)
            path.write_bytes(text.encode(encoding))
            assert listed(path) == ROWS, (encoding, delimiter)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["mélanome", "nævus"]),
        ("cp1250", ["łagodny", "złośliwy"]),
        ("cp1251", ["кошка", "собака"]),
        ("cp932", ["良性", "悪性"]),
    ],
)
def test_an_inferred_encoding_is_right_and_is_shown(tmp_path, encoding, labels):
    text = f"path,label\n0.png,{labels[0]}\n1.png,{labels[1]}\n"
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    found = listing(tmp_path / "m.csv")
    assert found.labels == labels and labels[0] in found.notes[0]


def test_the_files_on_disk_settle_the_encoding(tmp_path):
    """The same byte is õ in one code page and ő in another."""
    for encoding, name in (("cp1252", "erõs"), ("cp1250", "erős")):
        write(tmp_path / encoding / f"{name}.png")
        path = tmp_path / encoding / "m.csv"
        path.write_bytes(f"path,label\n{name}.png,{name}\n".encode(encoding))
        assert listed(path) == [(f"{name}.png", name, "train")]


def test_workbooks_json_and_exchange_formats(tmp_path):
    records = [dict(zip(HEADER, row, strict=True)) for row in TYPED[1:]]
    quoted = [[f'"{cell}"' if isinstance(cell, str) else cell for cell in row] for row in TYPED]
    texts = {
        "jsonl": "\n".join(map(json.dumps, records)),
        "json": json.dumps(records, indent=1),
        "prn": "\n".join("".join(f"{cell:<12}" for cell in row) for row in TYPED),
        "html": f"<html><table>{marked_up('<tr>{}</tr>', '<td><b>{}</b></td>')}</table></html>",
        "xml": '<?xml version="1.0"?><Workbook><Worksheet ss:Name="a"><Table>'
        + marked_up("<Row>{}</Row>", "<Cell><Data>{}</Data></Cell>"),
        "fods": open_document(),
        "slk": "ID;PWXL\n"
        + "".join(
            f"C;Y{y};X{x};K{cell}\n"
            for y, row in enumerate(quoted, 1)
            for x, cell in enumerate(row, 1)
        ),
        "dif": 'TABLE\n0,1\n""\nDATA\n0,0\n""\n'
        + "".join(
            "-1,0\nBOT\n" + "".join("0,7\nV\n" if c == 7 else f"1,0\n{c}\n" for c in row)
            for row in quoted
        )
        + "-1,0\nEOD",
    }
    paths = [save(tmp_path / f"m.{suffix}", text) for suffix, text in texts.items()]
    paths.append(save(tmp_path / "no_suffix", delimited(TYPED)))
    paths.append(workbook(tmp_path / "m.xlsx", about=[["By us"]], scans=[["Scans"], [], *TYPED]))
    with zipfile.ZipFile(tmp_path / "m.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", open_document())
    for path in [*paths, tmp_path / "m.ods"]:
        assert listed(path) == ROWS, path


def test_sheets_are_splits_or_else_a_question(tmp_path):
    first, second = [HEADER[:2], ("0.png", "a")], [HEADER[:2], ("1.png", "a")]
    path = workbook(tmp_path / "m.xlsx", Training=first, Test=second)
    assert listed(path) == [("0.png", "a", "train"), ("1.png", "a", "test")]
    with pytest.raises(FedQuadError, match=r"old.*new.* each list images"):
        listed(workbook(path, old=first, new=second))


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    rows = [("patient", "path", "label"), (17, "0.png", "a"), (None, "1.png", "a")]
    book = openpyxl.load_workbook(workbook(tmp_path / "m.xlsx", scans=rows))
    book["scans"].merge_cells("A2:A3")
    book.save(tmp_path / "m.xlsx")
    assert listing(tmp_path / "m.xlsx").groups == ["17", "17"]


def test_a_damaged_table_gets_one_line(tmp_path):
    rng = random.Random(0)
    path = tmp_path / "m.xlsx"
    wholes = [workbook(path, scans=TYPED).read_bytes(), open_document().encode()]
    wholes += [delimited(TYPED).encode("cp1252"), b'{"path": "0.png", "label": "a"}\n' * 2]
    for whole in wholes * 50:
        content = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            assert listing(path).labels
        except FedQuadError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable()


def test_any_labels_survive_a_round_trip(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        labels = [f"x{i}" + "".join(rng.choices('é猫",; ß', k=4)) + "z" for i in range(6)]
        rows = [(f"{i}.png", " ".join(label.split()), "train") for i, label in enumerate(labels)]
        order = rng.sample(range(3), 3)
        text = delimited(
            ([r[i] for i in order] for r in [HEADER, *rows]), delimiter=rng.choice(",;\t")
        )
        (tmp_path / "m.csv").write_bytes(text.encode(rng.choice(["utf-8", "utf-16"])))
        assert listed(tmp_path / "m.csv") == rows


def test_predict_takes_a_list_without_labels(tmp_path):
    write(tmp_path / "my scans/a, b.png")
    expected = [str(tmp_path / name) for name in ("0.png", "my scans/a, b.png")]
    for lines in (
        ["0.png", "my scans/a, b.png"],
        ["path", "0.png", '"my scans/a, b.png"'],
        ["id_code", "0", '"a, b"'],
        ["path;label", "0.png;", "my scans/a, b.png;null"],
        [json.dumps({"file_name": each}) for each in expected],
    ):
        assert list(pictures(save(tmp_path / "m.txt", *lines), 1)) == expected, lines
