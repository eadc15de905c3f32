"""A site's own account of the private sums that it has been in, over all runs and restarts."""

import json
from pathlib import Path
from typing import NamedTuple

from fedquad_flwr.privacy.accounting import Mechanism, Spending
from fedquad_flwr.privacy.ledger import transaction

ACCOUNT_FILE = "privacy.db"

_TABLES = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS sums (
    run TEXT, query TEXT, unit TEXT, noise REAL, rate REAL, PRIMARY KEY (run, query)
);
CREATE TABLE IF NOT EXISTS answers (
    run TEXT, query TEXT, sites TEXT, answer BLOB, PRIMARY KEY (run, sites)
);
"""


class Charge(NamedTuple):
    run: str
    query: str  # which is opened for one set of sites at most, and so is charged once
    unit: str
    mechanism: Mechanism


class Account:
    """A sum is charged, and its answer kept, before that answer leaves."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def spending(self) -> dict[tuple[str, str], Spending]:
        """By run and unit."""
        found: dict[tuple[str, str], Spending] = {}
        if self.path.exists():
            with transaction(self.path, _TABLES) as db:
                columns = "run, unit, noise, rate"
                rows = db.execute(f"SELECT {columns}, COUNT(*) FROM sums GROUP BY {columns}")
                for run, unit, noise, rate, count in rows:
                    found.setdefault((run, unit), Spending())[Mechanism(noise, rate)] = count
        return found

    def is_charged(self, charge: Charge) -> bool:
        with transaction(self.path, _TABLES) as db:
            return bool(
                db.execute("SELECT 1 FROM sums WHERE run = ? AND query = ?", charge[:2]).fetchone()
            )

    def answers(self, charge: Charge) -> dict[str, bytes]:
        """What it has sent, by `sites_key`. Only those of a run's latest query are kept."""
        with transaction(self.path, _TABLES) as db:
            rows = db.execute(
                "SELECT sites, answer FROM answers WHERE run = ? AND query = ?", charge[:2]
            )
            return dict(rows)

    def pay(self, charge: Charge, sites: list[str], answer: bytes) -> None:
        run, query, unit, mechanism = charge
        with transaction(self.path, _TABLES) as db:
            db.execute(
                "INSERT OR IGNORE INTO sums VALUES (?, ?, ?, ?, ?)", (run, query, unit, *mechanism)
            )
            db.execute("DELETE FROM answers WHERE run = ? AND query != ?", (run, query))
            db.execute(
                "INSERT INTO answers VALUES (?, ?, ?, ?)", (run, query, sites_key(sites), answer)
            )


def sites_key(sites: list[str]) -> str:
    return json.dumps(sorted(sites))
