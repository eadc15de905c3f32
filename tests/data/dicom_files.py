"""Small DICOM files for tests."""

import numpy as np
from pydicom import Dataset, uid


def write_dicom(path, values, photometric="MONOCHROME2", **fields):
    header = Dataset()
    header.SOPClassUID, header.SOPInstanceUID = uid.CTImageStorage, "1.2.3"
    header.set_pixel_data(np.asarray(values), photometric, 8 * np.asarray(values).itemsize)
    header.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path


def item(**fields):
    """A sequence of one item."""
    found = Dataset()
    found.update(fields)
    return [found]
