"""The sites that a site has agreed to add up with: their names and public keys."""

import json
import logging
import re
from pathlib import Path

from fedquad_flwr.config.limits import MAX_SITES
from fedquad_flwr.files import write_atomically
from fedquad_flwr.privacy import PUBLIC_KEY
from fedquad_flwr.privacy.keys import fingerprint

log = logging.getLogger(__name__)

PINS_FILE = "pins.json"
LACKS_ITS_KEY = "the list of sites lacks its key"

Roster = dict[str, str]  # each site's public key, by its name


class Refused(Exception):
    """A site will not go on with the protocol. The server may have the text."""


def majority(roster: Roster) -> int:
    """The sites that it takes to open a sum. Any two groups of this size have a site in common."""
    return max(2, len(roster) // 2 + 1)


def pinned(home: Path) -> Roster:
    """Empty before the site's first run."""
    path = home / PINS_FILE
    return json.loads(path.read_text()) if path.exists() else {}


def pin(home: Path, roster: Roster, own: str, approved: str | None, any_will_do: bool) -> None:
    """Keep the server's `roster`, or refuse it.

    The first is taken on trust, unless the operator has `approved` a fingerprint already. After
    that, a server that could add sites of its own making could open any sum with their help.
    """
    before = pinned(home)
    if roster == before and (approved is None or _is(approved, roster)):
        return
    keys = set(roster.values())
    if len(keys) != len(roster) or not all(re.fullmatch(PUBLIC_KEY, key) for key in keys):
        raise Refused("the list of sites is malformed")
    if len(roster) > MAX_SITES:
        raise Refused(f"the list of sites is longer than the limit of {MAX_SITES}")
    if own not in keys:
        raise Refused(LACKS_ITS_KEY)
    found = fingerprint(roster)
    if not (_is(approved, roster) if approved is not None else any_will_do or not before):
        log.warning(
            "Refusing a list of sites with the fingerprint %s (%s). Ask the other sites' operators "
            "whether they see the same. If so: fedquad site pin DIR %s",
            found, _difference(before, roster), found,
        )  # fmt: skip
        raise Refused(
            f"it has not pinned these sites ({_difference(before, roster)}). Its operator can "
            f"compare the fingerprint {found} with the others, and then run `fedquad site pin`"
        )
    write_atomically(home / PINS_FILE, json.dumps(roster, indent=1))
    log.info(
        "Pinned the keys of %s. Compare this fingerprint with their operators by phone: %s",
        ", ".join(map(repr, sorted(roster))), found,
    )  # fmt: skip


def _difference(before: Roster, after: Roster) -> str:
    changes = {
        "another key for": [n for n in before.keys() & after.keys() if before[n] != after[n]],
        "new:": after.keys() - before.keys(),
        "gone:": before.keys() - after.keys(),
    }
    listed = {what: ", ".join(map(repr, sorted(names)[:5])) for what, names in changes.items()}
    found = "; ".join(f"{what} {names}" for what, names in listed.items() if names)
    return found or "its operator has approved other ones"


def _is(typed: str, roster: Roster) -> bool:
    return re.sub(r"[\s-]", "", typed).upper() == fingerprint(roster).replace("-", "")
