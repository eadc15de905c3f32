"""DICOM files at sites: they look as in a simulation, and their headers stay where they are."""

import numpy as np
import pytest
from pydicom import Dataset, uid
from site_images import simulate

from fedquad_flwr.errors import FedQuadError

QUICK = "method=fedavg rounds=1 local.epochs=1 eval.untrained=false runtime.threads=1"
pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture
def root(tmp_path):
    """East's files have a window, and west's need a range."""
    rng = np.random.default_rng(0)
    for site in ("east", "west"):
        for i in range(24):
            header = Dataset()
            header.SOPClassUID = uid.CTImageStorage
            header.PatientID = header.PatientName = header.InstitutionName = f"SECRET{site}{i // 2}"
            header.set_pixel_data(
                rng.integers(2000, size=(8, 8), dtype=np.uint16), "MONOCHROME2", 12
            )
            if site == "east":
                header.WindowCenter, header.WindowWidth = 500, 300
            (folder := tmp_path / "sites" / site / "ab"[i // 12]).mkdir(parents=True, exist_ok=True)
            header.save_as(folder / f"IM{i}", enforce_file_format=True)
    return tmp_path / "sites"


def check_silence(near, said):
    assert near.traffic and not any("SECRET" in repr(reply) for _, _, reply in near.traffic)
    stored = (each for each in near.home.rglob("*") if each.is_file() and "sites" not in each.parts)
    assert "SECRET" not in said.text and not any(b"SECRET" in each.read_bytes() for each in stored)


@pytest.mark.parametrize("setting", ["", "data.range=[0,900]"])
def test_sites_train_the_model_of_their_simulation(near, root, tmp_path, said, setting):
    simulate(root, tmp_path / "simulated", f"{QUICK} {setting}")
    near.connect_all(root).run(f"{QUICK} {setting}")
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    check_silence(near, said)


def test_a_damaged_header_is_quoted_nowhere(near, root, said):
    file = root / "east/a/IM0"
    file.write_bytes(file.read_bytes().replace(b"MONOCHROME2", b"SECRET^NAME"))
    with pytest.raises(FedQuadError, match="its data cannot be read") as caught:
        near.connect_all(root).run(f"{QUICK} clients=2")
    assert "IM0" in said.text and "IM0" not in str(caught.value)
    check_silence(near, said)
