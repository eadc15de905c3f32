"""Read a site's data as a run would, and say what is there. Nothing leaves this machine."""

import argparse
from dataclasses import replace

from fedquad_flwr.cli.model_command import standard_output
from fedquad_flwr.terminal import printable


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="fedquad check", description=__doc__)
    kinds = "class folders, a manifest (CSV, workbook, JSON Lines or list), its folder, or an .npz"
    parser.add_argument("path", metavar="PATH", help=kinds)
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as data.size=96")
    args = parser.parse_args(argv)
    from fedquad_flwr.config.compose import compose
    from fedquad_flwr.data.describe import describe
    from fedquad_flwr.data.load import load_dataset
    from fedquad_flwr.data.splits.calibration_images import SITE_MIN_CLASS_COUNT

    chosen = any(each.startswith("data=") for each in args.overrides)
    cfg = compose([*([] if chosen else ["data=custom"]), *args.overrides])
    dataset = load_dataset(replace(cfg.data, path=args.path))
    least = max(cfg.privacy.min_class_count, SITE_MIN_CLASS_COUNT)
    with standard_output() as out:
        print(printable("\n".join(describe(dataset, least))), file=out)
