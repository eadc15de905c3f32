"""What `flwr run` sends. Flower silently leaves out some names, such as those of tests."""

import io
import zipfile
from pathlib import Path

from flwr.cli.build import build_fab_from_disk

ROOT = Path(__file__).parents[2]


def test_the_bundle_holds_every_module_and_config():
    files = [*ROOT.glob("fedquad_flwr/**/*.py"), *ROOT.glob("conf/**/*.yaml")]
    bundled = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(ROOT))).namelist()
    assert {path.relative_to(ROOT).as_posix() for path in files} - set(bundled) == set()
