"""Write a model as one ONNX file."""

from pathlib import Path

from fedquad_flwr.cli.model_command import model_parser


def main(argv: list[str]) -> None:
    parser = model_parser("export", __doc__, paths=None)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.onnx", help="by default, beside the model"
    )
    args = parser.parse_args(argv)
    if args.output and args.output.suffix != ".onnx":
        parser.error("-o takes a name that ends in .onnx")
    from fedquad_flwr.inference.export import export_onnx
    from fedquad_flwr.inference.model import load, model_path

    output = args.output or model_path(args.run).with_suffix(".onnx")
    export_onnx(load(args.run, "cpu", args.backbone), output)
    print(f"Wrote {output}")
