"""`fedquad report`: runs or sweeps to tables, figures and one page."""

import argparse
from pathlib import Path

from fedquad_flwr.errors import FedQuadError


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fedquad report",
        description="Print mean ± sd over seeds, and write report.html, .csv, .md, .tex and the "
        "figures as SVG and PDF.",
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run or a sweep")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="default: DIR, or ./report for several"
    )
    parser.add_argument(
        "--paper", action="store_true", help="also list the paper's cells that weren't run"
    )
    parser.add_argument(
        "--baseline", metavar="NAME", help="test the others against this method or row, by seed"
    )
    parser.add_argument(
        "--target",
        type=float,
        action="append",
        default=[],
        metavar="PERCENT",
        help="list the rounds and bytes that it takes to reach this accuracy; may be repeated",
    )
    args = parser.parse_intermixed_args(argv)
    for target in args.target:
        if not 1 <= target <= 100:
            raise FedQuadError(f"--target is an accuracy in percent, from 1 to 100, not {target:g}")

    from fedquad_flwr.report.runs import find_runs
    from fedquad_flwr.report.study import Study
    from fedquad_flwr.report.table import as_text, printable

    study = Study(find_runs(args.folders))
    if not study.runs:
        folder, reason = next(iter(study.left_out.items()))
        raise FedQuadError(printable(f"no run has finished: {folder} ({reason})"))

    from fedquad_flwr.report.study_report import LEGEND, StudyReport

    report = StudyReport(study, args.paper, args.baseline, args.target)
    print(LEGEND, end="\n\n")
    print(*map(as_text, report.headline_tables()), sep="\n", flush=True)
    if args.paper and not report.paper:
        print("No run has the settings of a cell in the paper's tables.")
    output = args.output or (args.folders[0] if len(args.folders) == 1 else Path("report"))
    report.write(output)
    print("The page, with the tables and figures beside it:", printable(output / "report.html"))
