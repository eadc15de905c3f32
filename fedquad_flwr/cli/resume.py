"""`fedquad resume`: go on with a simulation from its checkpoint."""

import argparse
from dataclasses import replace
from pathlib import Path

from fedquad_flwr.cli.train import run_one
from fedquad_flwr.config.compose import compose, typed_settings
from fedquad_flwr.config.schema import Job


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fedquad resume", description="Go on with a run.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", help="such as rounds=40")
    args = parser.parse_args(argv)
    if "resume" in typed_settings(args.overrides):
        parser.error("name the run once, without resume=")
    # The folder's name is set afterwards, so that Hydra never reads it.
    cfg = replace(compose([*args.overrides, "resume=."]), resume=str(args.run.resolve()))
    run_one(Job(cfg, args.overrides))
    return 0
