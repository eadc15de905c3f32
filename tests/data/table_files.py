"""Small manifests for tests, beside images whose grey level is their number."""

from pathlib import Path

from image_files import write

from fedquad_flwr.config.schema import ColumnsConfig, DataConfig
from fedquad_flwr.data.readers.sources import find_source


def images(root, count, pattern="{}.png", start=0):
    for level in range(start, start + count):
        write(root / pattern.format(level), level, side=4)


def save(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def listing(path, images=None, rules=2, **columns):
    cfg = DataConfig("custom", str(path), columns=ColumnsConfig(**columns))
    cfg.images, cfg.rules = images and str(images), rules
    return find_source(cfg).read()


def listed(path, **settings):
    """Each image's path from the table's folder, its label and its split."""
    found, root = listing(path, **settings), path if path.is_dir() else path.parent
    paths = [Path(each).relative_to(root).as_posix() for each in found.pictures()]
    return list(zip(paths, found.labels, found.splits, strict=True))
