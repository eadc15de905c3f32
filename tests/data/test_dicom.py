"""2-D DICOM: pydicom's samples against its own rendering, and files whose look we can work out."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from dicom_files import item, write_dicom
from image_files import load, write
from PIL import Image
from pydicom import pixels
from pydicom.encaps import encapsulate
from table_files import save

from fedquad_flwr.config.schema import ColumnsConfig
from fedquad_flwr.data.decode import decode
from fedquad_flwr.errors import FedQuadError

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
RAMP = np.arange(0, 1600, 100, dtype=np.int16).reshape(4, 4)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 500.5, "WindowWidth": 1001}  # 0 to 1000
pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")


def rendered(header):
    """By pydicom alone, from 0 to 255; and the range, if the file doesn't say how to show it."""
    values, extent = header.pixel_array, ()
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        black, white = 0, np.iinfo(values.dtype).max
    elif "WindowCenter" in header:
        values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, header), header)
        black, white = pixels.apply_voi_lut(np.array([-1e9, 1e9]), header)
    elif header.SamplesPerPixel == 3 or header.BitsStored <= 8:
        black, white = 0, 2**header.BitsStored - 1
    else:
        values = pixels.apply_modality_lut(values, header)
        extent = black, white = float(values.min()), float(values.max())
    if header.PhotometricInterpretation == "MONOCHROME1":  # which pydicom leaves to its caller
        black, white = white, black
    return np.rint((values.astype(float) - black) * 255 / (white - black)).astype(np.uint8), extent


def test_pydicoms_samples_match_its_own_rendering():
    compared = 0
    for path in [*SAMPLES.glob("*.dcm"), *SAMPLES.glob("dicomdirtests/[0-9]*/*/*")]:
        try:
            header = pydicom.dcmread(path)
            expected, extent = rendered(header)
        except Exception:  # it holds no image, or is one of the damaged samples
            continue
        if int(header.get("NumberOfFrames") or 1) == 1:
            side = max(expected.shape[:2])
            square = Image.fromarray(expected).resize((side, side), Image.Resampling.BILINEAR)
            found = decode(str(path), side, 3 if expected.ndim == 3 else 1, extent)
            assert np.abs(found.squeeze() - np.asarray(square, int)).max() <= 1, path.name
            compared += 1
    assert compared >= 75


def shown(path, *how, **more):
    return decode(str(path), 4, 1, *how, **more)[..., 0]


def levels(values, black, white):
    return np.rint(np.clip((values - black) / (white - black), 0, 1) * 255)


def test_rescale_then_window_then_inversion(tmp_path):
    expected = levels(2.0 * RAMP - 1000, 0, 1000)
    assert (shown(write_dicom(tmp_path / "a", RAMP, **CT, **WINDOW)) == expected).all()
    two = {
        "WindowCenter": [500.5, 40],
        "WindowWidth": [1001, 80],
        "PresentationLUTShape": "INVERSE",
    }
    assert (
        shown(write_dicom(tmp_path / "b", RAMP, "MONOCHROME1", **CT, **two)) == 255 - expected
    ).all()
    nested = item(PixelValueTransformationSequence=item(**CT), FrameVOILUTSequence=item(**WINDOW))
    assert (
        shown(write_dicom(tmp_path / "c", RAMP, SharedFunctionalGroupsSequence=nested)) == expected
    ).all()
    empty = write_dicom(tmp_path / "d", RAMP, **CT, WindowCenter=0, WindowWidth=0)
    assert (shown(empty, (0, 1000)) == expected).all()


def test_lookup_tables(tmp_path):
    def table(values):
        data = np.array(values, "<u2").tobytes()
        return item(LUTDescriptor=[len(values), 0, 16], LUTData=data)

    stored, squares = np.arange(16, dtype=np.uint16).reshape(4, 4), np.arange(16) ** 2
    luts = {"ModalityLUTSequence": table(range(15, -1, -1)), "VOILUTSequence": table(257 * squares)}
    path = write_dicom(tmp_path / "a.dcm", stored, **luts, **WINDOW)
    assert shown(path).ravel().tolist() == squares[::-1].tolist()


def test_lossless_jpeg_keeps_signed_values(tmp_path):
    values = RAMP - 700
    header = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", values))
    frame = imagecodecs.jpeg8_encode(values.view(np.uint16), lossless=True, bitspersample=16)
    header.PixelData = encapsulate([bytes(frame)])
    header["PixelData"].VR, header["PixelData"].is_undefined_length = "OB", True
    header.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    header.save_as(tmp_path / "a.dcm")
    assert (shown(tmp_path / "a.dcm", (-700, 320)) == levels(values, -700, 320)).all()


def test_a_range_that_is_set_replaces_the_windows_but_a_measured_one_does_not(tmp_path):
    write_dicom(tmp_path / "a/0.dcm", RAMP, **CT, **WINDOW)
    units = 2.0 * RAMP - 1000

    def first(**settings):
        dataset = load(tmp_path, test_fraction=0, **settings)
        return dataset.range, dataset.train.pixels[0, ..., 0].tolist()

    assert first() == ((), levels(units, 0, 1000).tolist())
    assert first(range=[-160, 860]) == ((-160, 860), levels(units, -160, 860).tolist())
    assert first(windows=False) == ((-1000, 2000), levels(units, -1000, 2000).tolist())
    write_dicom(tmp_path / "b/0.dcm", RAMP, **CT)
    assert first() == ((-1000, 2000), levels(units, 0, 1000).tolist())


NAMES = ["a.dcm", "B.DCM", "IM0001", "1.2.840.7", "c.IMA"]


def test_files_are_found_under_any_name(tmp_path):
    for level, name in enumerate(NAMES):
        write_dicom(tmp_path / "scans/ill" / name, np.full((4, 4), level, np.uint8))
    write(tmp_path / "scans/well/0.png", 9, side=4)
    (tmp_path / "scans/ill/DICOMDIR").write_bytes((SAMPLES / "dicomdirtests/DICOMDIR").read_bytes())
    (tmp_path / "scans/ill/README").write_text("Not an image")
    found = load(tmp_path / "scans", test_fraction=0).train.pixels[:, 0, 0, 0]
    assert sorted(found) == [0, 1, 2, 3, 4, 9]
    cells = ["a", "B.DCM", "IM0001", "1.2.840.7", "c.IMA"]
    table = save(tmp_path / "m.csv", "id,label", *(f"{cell},x" for cell in cells))
    assert load(table, test_fraction=0).train.pixels[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]


def patients(root, fields):
    """40 images, whose grey level is their number."""
    for i in range(40):
        write_dicom(root / f"{i % 2}/{i}.dcm", np.full((4, 4), i, np.uint8), **fields(i))
    return root


def sides(dataset, per_patient):
    return [set(s.pixels[:, 0, 0, 0] // per_patient) for s in (dataset.train, dataset.test)]


def test_no_patient_is_on_both_sides_and_none_is_stored(tmp_path, cache):
    root = patients(tmp_path / "scans", lambda i: {"PatientID": f"SECRET{i // 4}"})
    train, test = sides(load(root), 4)
    assert test and not train & test
    assert not any(b"SECRET" in each.read_bytes() for each in cache.rglob("*") if each.is_file())
    train, test = sides(load(root, columns=ColumnsConfig(group="none")), 4)
    assert train & test
    # A manifest's lesions are kept together with their patient.
    rows = (f"scans/{i % 2}/{i}.dcm,{i % 2},L{i // 2}" for i in range(40))
    train, test = sides(load(save(tmp_path / "m.csv", "path,label,lesion_id", *rows)), 4)
    assert test and not train & test


def test_a_given_split_that_cuts_a_patient_is_pointed_out(tmp_path, said):
    for level, split in enumerate(("train", "val", "test")):
        values = np.full((4, 4), level, np.uint8)
        write_dicom(tmp_path / split / "a/0.dcm", values, PatientID=str(level // 2))
    load(tmp_path)
    assert "1 groups in both train and val" in said.text and "train and test" not in said.text


def test_an_anonymisers_one_patient_gives_way_to_the_study(tmp_path, said):
    root = patients(tmp_path, lambda i: {"PatientID": "anon", "StudyInstanceUID": f"1.{i // 5}"})
    train, test = sides(load(root), 5)
    assert test and not train & test and "name one patient" in said.text


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ("SC_rgb_rle_2frame", "several frames"),
        ("reportsi", "without an image"),
        ("rtstruct", "without an image"),
        ("MR_truncated", "cut short"),
        ("badVR", "header is damaged"),
    ],
)
def test_what_cannot_be_read_is_named_without_its_header(tmp_path, sample, cause):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/scan").write_bytes((SAMPLES / f"{sample}.dcm").read_bytes())
    with pytest.raises(FedQuadError, match=rf"a/scan' \([^0-9]*{cause}[^()]*\)$") as caught:
        load(tmp_path)
    assert "1A" not in str(caught.value).rpartition("(")[2]  # badVR's number of frames
