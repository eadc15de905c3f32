"""Which sites the server's operator has admitted."""

import json
import os
from pathlib import Path

from fedquad_flwr.data.dataset import canonical
from fedquad_flwr.privacy.pins import Roster

ADMITTED = "FEDQUAD_ADMITTED"  # `fedquad server start` sets it to the path of their list


def admitted_sites() -> Roster:
    """Empty under a SuperLink that was started by hand."""
    if not (path := os.environ.get(ADMITTED)):
        return {}
    return {canonical(name): key for name, key in json.loads(Path(path).read_bytes()).items()}
