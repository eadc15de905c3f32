"""Write the embeddings of images. Prints CSV: path, z0, z1, ..."""

from pathlib import Path

from fedquad_flwr.cli.model_command import model_parser, standard_output
from fedquad_flwr.spreadsheets import write_rows


def main(argv: list[str]) -> None:
    parser = model_parser("embed", __doc__, paths="PATH")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.npz", help="store them here, exactly"
    )
    args = parser.parse_args(argv)
    if args.output and args.output.suffix != ".npz":
        parser.error("-o takes a name that ends in .npz; for CSV, redirect the output")
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists: delete it, or choose another name")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent}")
    from fedquad_flwr.allocator import keep_freed_memory
    from fedquad_flwr.inference import load
    from fedquad_flwr.inference.inputs import pictures
    from fedquad_flwr.inference.stored_embeddings import save_embeddings

    keep_freed_memory()
    model = load(args.run, backbone=args.backbone)
    if args.output:
        save_embeddings(args.output, model, *model.embed(args.paths))
        return
    spec = model.network.spec
    batches = model.embedded(pictures(args.paths, spec.channels))
    with standard_output() as out:
        write_rows(out, [["path", *(f"z{i}" for i in range(spec.embedding))]])
        for names, batch in batches:
            rows = batch.double().round(decimals=7).tolist()
            write_rows(out, ([name, *row] for name, row in zip(names, rows, strict=True)))
