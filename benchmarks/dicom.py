"""CPU time and peak memory of decoding DICOM files, beside a plain loop over pydicom.

python benchmarks/dicom.py
"""

import os
import resource
import tempfile
from pathlib import Path

import numpy as np
from images import measure
from pydicom import Dataset, uid

SIZE, DISTINCT_BYTES = 64, 2e8  # further files are links, to spare the disk
USUAL = ((1000, (512, 512)), (100, (3000, 2500)))  # files, their height and width
TENFOLD = ((10_000, (512, 512)), (100, (9500, 7900)))
OURS = f"""
import sys
from fedquad_flwr.data.load import DataConfig, load_dataset
load_dataset(DataConfig("custom", sys.argv[1], {SIZE}, 1, cache=sys.argv[2]))
"""
PLAIN = f"""
import sys, pathlib, numpy, pydicom
from PIL import Image
for path in pathlib.Path(sys.argv[1]).glob("*/*"):
    header = pydicom.dcmread(path)
    shown = pydicom.pixels.apply_voi_lut(
        pydicom.pixels.apply_modality_lut(header.pixel_array, header), header
    )
    shown = numpy.uint8((shown + 1024) * (255 / 4095))
    Image.fromarray(shown).resize(({SIZE}, {SIZE}), Image.Resampling.BILINEAR)
"""


def write_files(root: Path, count: int, shape: tuple[int, int]) -> None:
    """Uncompressed, of 12 bits, with a rescale and a window."""
    rng, distinct = np.random.default_rng(0), int(DISTINCT_BYTES / 2 / np.prod(shape)) + 1
    (folder := root / "scans").mkdir(parents=True)
    for i in range(count):
        if i >= distinct:
            os.link(folder / f"{i % distinct}.dcm", folder / f"{i}.dcm")
            continue
        header = Dataset()
        header.SOPClassUID, header.PatientID = uid.CTImageStorage, str(i)
        header.set_pixel_data(rng.integers(4096, size=shape, dtype=np.uint16), "MONOCHROME2", 12)
        header.RescaleSlope, header.RescaleIntercept = 1, -1024
        header.WindowCenter, header.WindowWidth = 1000, 3000
        header.save_as(folder / f"{i}.dcm", enforce_file_format=True)


def cpu_seconds() -> float:
    """Of the processes that have ended, with their workers."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    for count, shape in USUAL + TENFOLD:
        with tempfile.TemporaryDirectory() as scratch:
            write_files(data := Path(scratch, "data"), count, shape)
            jobs = {"FedQuad": OURS} | ({"pydicom": PLAIN} if (count, shape) in USUAL else {})
            for name, code in jobs.items():
                before = cpu_seconds()
                measure(f"{count:,} of {shape}: {name}", code, data, Path(scratch, "cache"))
                print(f"{'of CPU time':>36} {cpu_seconds() - before:6.1f} s")


if __name__ == "__main__":
    main()
