"""Class folders: [SITE/][train|val|test/]CLASS/IMAGE."""

from collections import Counter
from dataclasses import replace

from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.split_names import UNLABELLED, split_in, split_of, splits_of
from fedquad_flwr.data.readers.walk import SUFFIXES, Folder
from fedquad_flwr.errors import FedQuadError

LAYOUTS = "CLASS/, train/CLASS/, SITE/CLASS/ or SITE/train/CLASS/"


def list_folders(root: Folder, rules: int) -> Listing:
    if rules > 1:
        whole, root = root, _without_unlabelled(root)
        if whole.folders and not root.folders and not root.images:
            return Listing(list, [], [])  # a site that has no labels
    by_site = _holds_sites(root, rules)
    if by_site and rules > 1:
        _check_sites(root)
    paths: list[str] = []
    deeper: list[str] = []
    loose = list(root.images) if by_site else []
    listing = Listing(lambda: paths, [], [], [] if by_site else None)
    for site in root.folders if by_site else [root]:
        name = _name(site) if by_site else ""
        before = len(paths)
        parts = _splits(site, rules)
        if rules > 1:
            _check_classes(site, [part for _, part in parts])
        loose += site.images + [i for _, part in parts if part is not site for i in part.images]
        for split, part in parts:
            for folder in _classes(part, certain=part is not site):
                images = [
                    i for i in folder.all_images() if rules > 1 or i.lower().endswith(SUFFIXES)
                ]
                paths += images
                deeper += [folder.path] if folder.folders else []
                listing.labels += [_name(folder)] * len(images)
                listing.splits += [split] * len(images)
        if len(paths) == before:
            hint = ". If it is one class's folder, name the folder above it" * bool(site.images)
            raise FedQuadError(f"{site.path} has no images in class folders: use {LAYOUTS}{hint}")
        if listing.sites is not None:
            listing.sites += [name] * (len(paths) - before)
        if parts[0][1] is not site and "test" in (split_of(e, rules) for e in site.empty):
            listing.untested.add(name)

    if by_site:
        listing.notes.append(f"Read as sites: {some([site.name for site in root.folders])}")
    if deeper:
        listing.notes.append(f"Read as classes, with all their sub-folders: {some(deeper, 3)}")
    left_out = {"in no class folder": loose, "not images": root.strays}
    for what, files in left_out.items():
        if files:
            listing.notes.append(f"Left out {len(files):,} files, {what}: {some(files, 3)}")
    return listing


def _without_unlabelled(folder: Folder) -> Folder:
    """The tree without `unlabelled/` and the like."""
    others = (_without_unlabelled(f) for f in folder.folders if split_of(f.name) != UNLABELLED)
    return replace(folder, folders=[each for each in others if each.images or each.folders])


def _meanings(parent: Folder, rules: int) -> list[str | None]:
    """The split that each folder in `parent` is named for, if any."""
    names = [each.name for each in parent.folders]
    together = splits_of(names) if rules > 1 else None
    return [*(together or (split_of(name, rules) for name in names))]


def _has_splits(parent: Folder, rules: int) -> bool:
    """Whether its folders are splits. A lone train/ of images is a class, as in CIFAR-100."""
    meanings = _meanings(parent, rules)
    nested = (split and each.folders for split, each in zip(meanings, parent.folders, strict=True))
    return any(nested) or (len(meanings) > 1 and all(meanings))


def _splits(site: Folder, rules: int) -> list[tuple[str, Folder]]:
    if not _has_splits(site, rules):
        return [("train", site)]
    parts = list(zip(_meanings(site, rules), site.folders, strict=True))
    if others := [each.name for split, each in parts if not split]:
        raise FedQuadError(
            f"{site.path} has {some(others)} beside its train or test folder. Are those classes,"
            " sites or neither? Move them into a split, or away"
        )
    return [
        (split, _unwrapped(each) if rules > 1 else each)
        for split, each in parts
        if split and split != UNLABELLED
    ]


def _unwrapped(part: Folder) -> Folder:
    """Unzipping often gives test/test/CLASS/."""
    doubled = [each.name for each in part.folders] == [part.name] and not part.images
    return (
        part.folders[0] if doubled and (part.folders[0].folders or part.name != "train") else part
    )


def _holds_sites(root: Folder, rules: int) -> bool:
    if _has_splits(root, rules):
        return False
    if any(_has_splits(each, rules) for each in root.folders):
        return True
    return _share_classes(root) and not any(each.images for each in root.folders)


def _check_sites(root: Folder) -> None:
    for site in root.folders:
        if (split := split_in(site.name)) and not _has_splits(site, rules=2):
            raise FedQuadError(
                f"is {site.path} a site, or the {split} split? For a split, use train/CLASS/ and"
                " test/CLASS/. For a site, use SITE/train/CLASS/"
            )


def _check_classes(site: Folder, parts: list[Folder]) -> None:
    """Refuse a folder named like a split among or inside the classes: it would be trained on."""
    names = [{each.name.lower() for each in part.folders} for part in parts]
    # These can be real classes: "train", "valid" beside "invalid", and a name in every split.
    harmless = {"train"} | ({"valid"} if "invalid" in set.union(*names) else set())
    harmless |= set.intersection(*names) if len(parts) > 1 else set()
    for folder in (folder for part in parts for folder in part.folders):
        doubted = [each for each in folder.folders if split_of(each.name) in ("val", "test")]
        if split_of(folder.name):
            doubted += [folder] if folder.folders or folder.name.lower() not in harmless else []
        elif parts[0] is site and folder.folders and split_in(folder.name):
            doubted.append(folder)
        if doubted:
            raise FedQuadError(
                f"is {doubted[0].path} a split, or part of the classes? Use train/CLASS/ and"
                " test/CLASS/, or list the images in a manifest"
            )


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
            " images in a manifest"
        )
    return parent.folders


def _name(folder: Folder) -> str:
    try:
        folder.name.encode()
    except UnicodeEncodeError:
        raise FedQuadError(f"the name of {folder.path!r} is not UTF-8: rename it") from None
    return folder.name
