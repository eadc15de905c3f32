"""A search's results as one self-contained page of thumbnails."""

import io
import logging
import os
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from fedquad_flwr.data.images.stream import Unreadable, decoded
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.inference.gallery import Match
from fedquad_flwr.inference.inputs import pictures_named
from fedquad_flwr.inference.model import Model
from fedquad_flwr.terminal import printable

log = logging.getLogger(__name__)

SIDE = 128
MOST_SHOWN = 2000  # matches, which make a page of about 10 MB
_MARK = '<meta name="generator" content="FedQuad search">'
_TEMPLATE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">{{ mark | safe }}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Nearest images</title>
<style>
body { font: 13px/1.4 system-ui, sans-serif; color: #1c2430; background: #f4f6f8; margin: 24px; }
section { display: flex; gap: 12px; overflow-x: auto; background: white; padding: 12px;
  border: 1px solid #dfe3e8; border-radius: 8px; margin: 12px 0; }
figure { margin: 0; flex: none; width: {{ side }}px; overflow-wrap: anywhere; }
figure:first-child { padding-right: 12px; border-right: 2px solid #c8ced6; }
img, .absent { display: block; width: {{ side }}px; height: {{ side }}px; background: #edf0f3; }
b { display: block; }
</style></head><body>
<h1>Nearest images</h1>
{% if left_out %}<p>The last {{ left_out }} matches are not shown.</p>{% endif %}
{% macro figure(title, path) -%}
<figure>{% if path in thumbnails %}<img alt="" src="data:image/jpeg;base64,{{ thumbnails[path] }}">
{%- else %}<div class="absent">The image is not here.</div>{% endif %}
<figcaption><b>{{ title }}</b><bdi>{{ path | printable }}</bdi></figcaption></figure>
{%- endmacro %}
{% for row in rows %}<section>{{ figure("query", row[0].query) }}
{% for match in row %}{{ figure("%d: at %.4g" % (match.rank, match.distance), match.path) }}
{% endfor %}</section>
{% endfor %}</body></html>
"""


def check_page(path: Path) -> None:
    """Only an earlier page of a search is written over."""
    if not path.parent.is_dir():
        raise FedQuadError(f"there is no folder {path.parent}")
    if path.exists():
        with path.open("rb") as file:
            if _MARK.encode() not in file.read(200):
                raise FedQuadError(f"{path} exists and is not a search's page: choose another name")


def write_page(path: str | os.PathLike[str], model: Model, matches: Sequence[Match]) -> None:
    """A row for each query. The thumbnails show the images as the model's decoding does."""
    check_page(path := Path(path))
    shown, rows = matches[:MOST_SHOWN], list[list[Match]]()
    for match in shown:
        if match.rank == 1 or not rows:
            rows.append([])
        rows[-1].append(match)
    environment = jinja2.Environment(autoescape=True)
    environment.filters["printable"] = printable
    page = environment.from_string(_TEMPLATE).render(
        rows=rows,
        thumbnails=_thumbnails(model, {name for each in shown for name in (each.query, each.path)}),
        left_out=len(matches) - len(shown),
        side=SIDE,
        mark=_MARK,
    )
    write_atomically(path, page)


def _thumbnails(model: Model, names: set[str]) -> dict[str, str]:
    """JPEG in base 64, for those of the images that can be found."""
    spec, found = model.network.spec, {}
    images = pictures_named(names, spec.channels)
    try:
        for batch in decoded(images, SIDE, spec.channels, spec.range, windows=spec.windows):
            for name, pixels in zip(batch.names, batch.pixels, strict=True):
                image = Image.fromarray(pixels if spec.channels == 3 else pixels[..., 0])
                image.save(content := io.BytesIO(), "JPEG", quality=85)
                found[name] = b64encode(content.getvalue()).decode()
    except Unreadable as error:
        log.warning("without a thumbnail: %s", error)
    return found
