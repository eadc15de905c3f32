"""Find the images of a gallery that are nearest to each query. Prints CSV: query, rank, path,
distance."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fedquad_flwr.cli.model_command import at_least_one, model_parser, standard_output
from fedquad_flwr.spreadsheets import write_rows

WORTH_AN_INDEX = 100  # queries; fewer are answered exactly in the time that building one takes


def main(argv: list[str]) -> None:
    parser = model_parser("search", __doc__, paths="QUERY")
    parser.add_argument(
        "--gallery", required=True, metavar="PATH", help="images, or what `fedquad embed` wrote"
    )
    parser.add_argument("-k", type=at_least_one, default=5, help="matches for each query (5)")
    parser.add_argument("--page", type=Path, metavar="FILE.html", help="also write thumbnails")
    parser.add_argument("--exact", action="store_true", help="never use an approximate index")
    args = parser.parse_args(argv)
    from fedquad_flwr.allocator import keep_freed_memory
    from fedquad_flwr.inference import Match, load
    from fedquad_flwr.inference.inputs import pictures
    from fedquad_flwr.inference.search_page import check_page, write_page

    keep_freed_memory()
    if args.page:
        check_page(args.page)
    model = load(args.run, backbone=args.backbone)
    # This also refuses a mistyped query before the gallery is embedded.
    queries = sum(
        1 for _ in islice(pictures(args.paths, model.network.spec.channels), WORTH_AN_INDEX)
    )
    gallery = model.gallery(args.gallery, exact=args.exact or queries < WORTH_AN_INDEX)
    for_page: list[Match] = []

    def rows() -> Iterator[tuple[object, ...]]:
        for match in gallery.matches(args.paths, args.k):
            if args.page:
                for_page.append(match)
            yield *match[:3], round(match.distance, 7)

    try:
        with standard_output() as out:
            write_rows(out, [Match._fields])
            write_rows(out, rows())
    finally:  # an unreadable query doesn't cost the others their page
        if for_page:
            write_page(args.page, model, for_page)
