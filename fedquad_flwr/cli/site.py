"""Take part in a federation with this machine's images. docs/deployment.md is the guide."""

import argparse
from pathlib import Path

from fedquad_flwr.services.programs import exit_on_sigterm, prepare_environment
from fedquad_flwr.terminal import printable


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    if args.action == "init":
        from fedquad_flwr.services.site import init_site

        public = init_site(args.folder, args.name, args.invitation, args.data)
        print(printable(f"Send {public} to the server's operator. It holds no secret."))
    elif args.action == "start":
        from fedquad_flwr.services.site import serve_site

        prepare_environment()
        exit_on_sigterm()
        serve_site(args.folder)
    elif args.action == "pin":
        from fedquad_flwr.services.site import pin_sites

        pinned = pin_sites(args.folder, " ".join(args.fingerprint))
        print(f"From its next request on, the site works only with the sites of {pinned}.")
    elif args.action == "statement":
        from fedquad_flwr.deployment.statement import statement
        from fedquad_flwr.services.enrolment import INVITATION, read_invitation

        known = (path := args.folder / INVITATION).exists()
        print(statement(args.folder, read_invitation(path).address if known else None))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedquad site", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.add_argument("folder", metavar="DIR", type=Path, help="the site's folder")
        return added

    init = action("init", "make the site's keys and settings, and SITE.pub for the server")
    init.add_argument("--name", metavar="SITE", required=True, help="the site's name")
    init.add_argument(
        "--invitation", metavar="FILE", type=Path, required=True, help="from the server's operator"
    )
    init.add_argument(
        "--data", metavar="PATH", type=Path, required=True, help="as for `fedquad check`"
    )
    action("start", "connect to the server and take part in its runs, in the foreground")
    pin = action("pin", "agree to a list of sites and keys")
    pin.add_argument("fingerprint", metavar="FINGERPRINT", nargs="+", help="as the others read it")
    action("statement", "print a page for a privacy officer: what has left, and how")
    return parser
