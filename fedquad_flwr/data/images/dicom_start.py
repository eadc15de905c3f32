"""Knowing a DICOM file by its first bytes, without importing pydicom."""

import re
from typing import IO

# "DICM" after 128 bytes of anything, even a TIFF's header. Old files start at their first element.
_START = re.compile(rb"(?s).{128}DICM|[\x02\x08]\x00.\x00")


def is_dicom(file: IO[bytes]) -> bool:
    found = _START.match(file.read(132)) is not None
    file.seek(0)
    return found
