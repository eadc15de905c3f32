"""Label images with a trained model. Prints CSV: path, label, confidence."""

from fedquad_flwr.cli.model_command import model_parser, standard_output
from fedquad_flwr.spreadsheets import write_rows


def main(argv: list[str]) -> None:
    args = model_parser("predict", __doc__, paths=True).parse_args(argv)
    from fedquad_flwr.client.device import keep_freed_memory
    from fedquad_flwr.inference import Prediction, load

    keep_freed_memory()
    predictions = load(args.run, backbone=args.backbone).predictions(args.paths)
    with standard_output() as out:
        write_rows(out, [Prediction._fields])
        write_rows(out, ((path, label, round(share, 6)) for path, label, share in predictions))
