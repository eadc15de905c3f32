"""Run the server of a federation of real sites. docs/deployment.md is the guide."""

import argparse
from pathlib import Path

from fedquad_flwr.services.programs import exit_on_sigterm, prepare_environment
from fedquad_flwr.terminal import printable


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    prepare_environment()
    from fedquad_flwr.services.enrolment import INVITATION, read_public_site
    from fedquad_flwr.services.server_folder import ServerFolder

    folder = ServerFolder(args.folder)
    if args.action == "init":
        from fedquad_flwr.services.connection import register_connection

        invitation = folder.init(args.host, args.port)
        register_connection(folder.authority, folder.settings().inner_port, take_name=True)
        print(f"Sites will connect to {invitation.address}: let that port through the firewall.")
        print(printable(f"Send each of them {args.folder / INVITATION}. It holds no secret."))
    elif args.action == "start":
        from fedquad_flwr.services.server import serve

        exit_on_sigterm()
        serve(folder)
    elif args.action == "train":
        from fedquad_flwr.services.train import train

        return 0 if train(folder, args.overrides) else 1
    else:
        if args.action == "admit":
            folder.admit([read_public_site(path) for path in args.sites], args.replace)
        else:
            folder.remove(args.name)
        print(printable(f"Admitted: {', '.join(site.name for site in folder.sites()) or 'none'}"))
        print(f"Fingerprint: {folder.fingerprint()}")
        print("A site that has trained with another list needs `fedquad site pin DIR FINGERPRINT`.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedquad server", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.add_argument("folder", metavar="DIR", type=Path, help="the server's folder")
        return added

    init = action("init", "make the certificates, and the invitation for the sites")
    init.add_argument("--host", required=True, help="the name or IP address that sites reach")
    init.add_argument("--port", type=int, help="the port that sites reach (at first 8443)")
    admit = action("admit", "let sites in, whether or not the server is running")
    admit.add_argument("sites", metavar="SITE.pub", type=Path, nargs="+", help="from the site")
    admit.add_argument("--replace", action="store_true", help="take new keys for a known name")
    action("remove", "shut a site out").add_argument("name", metavar="SITE", help="its name")
    action("start", "run the server, in the foreground")
    train = action("train", "train at the sites, and show the log; Ctrl-C stops the run")
    train.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as rounds=20")
    return parser
