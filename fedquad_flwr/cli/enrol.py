"""Add classes to a model from a few images each, with no training. RUN stays as it is."""

from pathlib import Path

from fedquad_flwr.cli.model_command import model_parser
from fedquad_flwr.terminal import printable


def main(argv: list[str]) -> None:
    parser = model_parser("enrol", __doc__, paths=None)
    parser.add_argument("path", metavar="PATH", help="class folders, a manifest or an .npz")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="NEW_RUN", help="a new folder"
    )
    args = parser.parse_args(argv)
    from fedquad_flwr.allocator import keep_freed_memory
    from fedquad_flwr.data.dataset import some
    from fedquad_flwr.inference import load
    from fedquad_flwr.inference.enrolled_run import check_unused

    keep_freed_memory()
    check_unused(args.output)
    old = load(args.run, backbone=args.backbone)
    (new := old.enrol(args.path)).save(args.output)
    added = some(new.classes[len(old.classes) :]) or "no new class"
    print(printable(f"Wrote {args.output}, with {added}: {len(new.classes)} classes in all"))
