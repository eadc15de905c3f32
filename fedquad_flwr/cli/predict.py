"""Label images with a trained model. Prints CSV: path, label, confidence, and with several
labels an image the probability of each."""

from fedquad_flwr.cli.model_command import at_least_one, model_parser, standard_output
from fedquad_flwr.spreadsheets import write_rows


def main(argv: list[str]) -> None:
    parser = model_parser("predict", __doc__, paths="PATH")
    parser.add_argument(
        "-k", "--top", type=at_least_one, default=1, metavar="K",
        help="add the next likeliest classes, up to label_K and confidence_K",
    )  # fmt: skip
    parser.add_argument(
        "--unknown", action="store_true",
        help="add the columns unknown (true or false) and novelty",
    )  # fmt: skip
    args = parser.parse_args(argv)
    from fedquad_flwr.allocator import keep_freed_memory
    from fedquad_flwr.inference import Answer, load

    keep_freed_memory()
    model = load(args.run, backbone=args.backbone)
    if args.unknown:
        model.check_threshold()
    if args.top > 1:
        model.check_one_label("--top")
    if model.network.spec.target == "several":
        findings = model.findings(args.paths)
        with standard_output() as out:
            write_rows(out, [["path", "label", "confidence", *model.classes]])
            write_rows(out, ([*each[:2], round(each[2], 6), *row] for each, row in findings))
        return
    answers = model.answers(args.paths, args.top)
    ranks = ["", *(f"_{rank}" for rank in range(2, min(args.top, len(model.classes)) + 1))]
    header = ["path", *(name + rank for rank in ranks for name in ("label", "confidence"))]

    def row(answer: Answer) -> list[object]:
        cells: list[object] = [answer.path]
        for label, confidence in answer.top:
            cells += [label, round(confidence, 6)]
        if args.unknown:
            cells += [str(answer.unknown).lower(), round(answer.novelty or 0, 6)]
        return cells

    with standard_output() as out:
        write_rows(out, [header + ["unknown", "novelty"] * args.unknown])
        write_rows(out, map(row, answers))
