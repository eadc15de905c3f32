"""DIR/site.toml, in which a site's operator says where the images are and what the site accepts."""

from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from fedquad_flwr.deployment.node_config import (
    KEYS,
    SITE_FILE,
    Refusal,
    SiteSettings,
    field_values,
    near_miss,
)
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically

TEMPLATE = """\
# This site's own settings, which no server can change. An edit applies from the next request.
# To set one, remove the # before it. FedQuad's docs/site.md has them all.

{given}
# The manifest's column of classes, if it has an unusual heading. Its values go to the server.
# label-column = "diagnosis"

# The site runs FedQuad's own parts and recommended backbones. It refuses others unless listed.
# plugins = ["our_package.OurLoss"]
# backbones = ["timm/convnext_tiny.fb_in22k"]

# Classes with fewer images than this are left out of the statistics of classes. It is 5 or more.
# min-class-count = 5

# Train on a rare class only if this many of its images stay hidden from any one site.
# cover = 5

# Take part only in runs with differential privacy, up to this epsilon for all of them together.
# The unit is "image", or "group" for a patient's images.
# max-epsilon = 3
# privacy-unit = "image"

# A sum is over more than half of the sites, and at least two. Ask for more here.
# fewest-sites = 3

# With true, the server may see this site's own update, as aggregator=median needs.
# single-updates = false

# The threads, and the GB of memory and of disk, that the server's requests may use.
# threads = 4
# memory = 8
# disk = 100
"""


def write_site_file(folder: Path, name: str, data: Path | str) -> None:
    """Write a new site's file. One that is there holds its operator's choices, so it stays."""
    path = folder / SITE_FILE
    if path.exists():
        raise FedQuadError(f"{path} already exists: edit it, or choose another folder")
    given = {"site-name": name, "data-path": str(Path(data).expanduser().absolute())}
    field_values(given, SITE_FILE, folder)
    try:
        content = TEMPLATE.format(given=tomlkit.dumps(given)).encode()
    except UnicodeEncodeError as error:
        raise FedQuadError(f"{SITE_FILE} cannot hold a name or a path that isn't UTF-8") from error
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def read_site_file(folder: Path) -> SiteSettings:
    folder, given = folder.absolute(), _document(folder).unwrap()
    for key in given:
        if key not in KEYS:
            meant = near_miss(key, KEYS)
            advice = f"where {meant!r} must be meant" if meant else f"none of {', '.join(KEYS)}"
            raise Refusal(f"its {SITE_FILE} has {key!r}, {advice}")
    if "data-path" not in given:
        raise Refusal(f'its {SITE_FILE} needs a line data-path = "DIR"')
    return SiteSettings(**field_values(given, SITE_FILE, folder), home=folder)


def set_fingerprint(folder: Path, text: str) -> None:
    """Agree to the sites and keys that have this fingerprint."""
    set_key(folder, "fingerprint", text)


def set_key(folder: Path, key: str, value: object) -> None:
    """The file's other lines and comments stay."""
    field_values({key: value}, SITE_FILE, folder)
    document, path = _document(folder), (folder / SITE_FILE).resolve()
    document[key] = value
    mode = path.stat().st_mode
    write_atomically(path, document.as_string())
    path.chmod(mode)


def _document(folder: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse((folder / SITE_FILE).read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FedQuadError(f"{folder} has no {SITE_FILE}: `fedquad site init` makes one") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"its {SITE_FILE} must be saved as UTF-8") from error
    except TOMLKitError as error:
        raise Refusal(f"its {SITE_FILE} is not valid TOML: {error}") from error
