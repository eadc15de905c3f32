"""Class folders: [SITE/][train|val|test/]CLASS/IMAGE."""

from collections import Counter

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.listing import SPLITS, Listing
from fedquad_flwr.data.walk import Folder, read_tree
from fedquad_flwr.errors import FedQuadError

LAYOUTS = "CLASS/, train/CLASS/, SITE/CLASS/ or SITE/train/CLASS/"


def list_folders(path: str) -> Listing:
    root = read_tree(path)
    by_site = _holds_sites(root)
    paths: list[str] = []
    deeper: list[str] = []
    loose = list(root.images) if by_site else []
    listing = Listing(lambda: paths, [], [], [] if by_site else None)
    for site in root.folders if by_site else [root]:
        name = _name(site) if by_site else ""
        before = len(paths)
        parts = _splits(site)
        loose += site.images + [i for _, part in parts if part is not site for i in part.images]
        for split, part in parts:
            for folder in _classes(part, certain=part is not site):
                images = folder.all_images()
                paths += images
                deeper += [folder.path] if folder.folders else []
                listing.labels += [_name(folder)] * len(images)
                listing.splits += [split] * len(images)
        if len(paths) == before:
            raise FedQuadError(f"{site.path} has no images in class folders: use {LAYOUTS}")
        if listing.sites is not None:
            listing.sites += [name] * (len(paths) - before)
        if parts[0][1] is not site and "test" in (SPLITS.get(e.lower()) for e in site.empty):
            listing.untested.add(name)

    if by_site:
        listing.notes.append(f"Read as sites: {some([site.name for site in root.folders])}")
    if deeper:
        listing.notes.append(f"Read as classes, with all their sub-folders: {some(deeper, 3)}")
    for what, files in (("in no class folder", loose), ("not images", root.strays)):
        if files:
            listing.notes.append(f"Left out {len(files):,} files, {what}: {some(files, 3)}")
    return listing


def _is_split(folder: Folder) -> bool:
    """A folder named train that holds only images is a class: CIFAR-100 has one."""
    return folder.name.lower() in SPLITS and bool(folder.folders)


def _has_splits(folder: Folder) -> bool:
    named = [each.name.lower() in SPLITS for each in folder.folders]
    return any(map(_is_split, folder.folders)) or (len(named) > 1 and all(named))


def _splits(site: Folder) -> list[tuple[str, Folder]]:
    if not _has_splits(site):
        return [("train", site)]
    if others := [each.name for each in site.folders if each.name.lower() not in SPLITS]:
        raise FedQuadError(
            f"{site.path} has {some(others)} beside its train or test folder. Are those classes,"
            " sites or neither? Move them into a split, or away"
        )
    return [(SPLITS[each.name.lower()], each) for each in site.folders]


def _holds_sites(root: Folder) -> bool:
    if _has_splits(root):
        return False
    if any(map(_has_splits, root.folders)):
        return True
    return _share_classes(root) and not any(each.images for each in root.folders)


def _share_classes(parent: Folder) -> bool:
    """Whether the folders in `parent` look like sites: the same names recur inside them."""
    names = Counter(inner.name for each in parent.folders for inner in each.folders)
    return len(names) > 1 and max(names.values()) > 1


def _classes(parent: Folder, certain: bool) -> list[Folder]:
    """The folders in `parent`, unless the classes might as well be one level further down."""
    nested = [each for each in parent.folders if each.folders]
    inner = {folder.name for each in nested for folder in each.folders}
    all_nested = len(inner) > 1 and len(nested) == len(parent.folders)
    if _share_classes(parent) or (all_nested and not certain):
        example = nested[0]
        raise FedQuadError(
            f"in {example.folders[0].path}, the class could be {example.name!r} or"
            f" {example.folders[0].name!r}. Use train/CLASS/ or SITE/train/CLASS/, or list the"
            " images in a CSV manifest"
        )
    return parent.folders


def _name(folder: Folder) -> str:
    try:
        folder.name.encode()
    except UnicodeEncodeError:
        raise FedQuadError(f"the name of {folder.path!r} is not UTF-8: rename it") from None
    return folder.name
