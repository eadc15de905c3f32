"""Score a finished run again, on its own test set or a new one. Prints JSON."""

import json
from pathlib import Path

from fedquad_flwr.cli.model_command import model_parser, standard_output


def main(argv: list[str]) -> None:
    parser = model_parser("evaluate", __doc__, paths=None)
    parser.add_argument(
        "path", metavar="PATH", nargs="?", type=Path, help="class folders, a manifest or an .npz"
    )
    parser.add_argument("--positive", metavar="CLASS", help="the positive one of two classes")
    args = parser.parse_args(argv)
    from fedquad_flwr.allocator import keep_freed_memory
    from fedquad_flwr.inference import load
    from fedquad_flwr.inference.evaluate import evaluate

    keep_freed_memory()
    result = evaluate(load(args.run, backbone=args.backbone), args.path, args.positive)
    with standard_output() as out:
        print(json.dumps(result, indent=2, ensure_ascii=False), file=out)
