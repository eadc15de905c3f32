"""What a site must remember for its masks to be safe, across restarts and resumed runs."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from fedquad_flwr.privacy.pins import Refused

LEDGER_FILE = "ledger.db"

_TABLES = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS offers (run TEXT PRIMARY KEY, mask_key TEXT, seeds BLOB);
CREATE TABLE IF NOT EXISTS used (mask_key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS latest (run TEXT PRIMARY KEY, context TEXT, query TEXT, terms TEXT);
CREATE TABLE IF NOT EXISTS opened (run TEXT, query TEXT, sites TEXT, PRIMARY KEY (run, query));
"""


class Ledger:
    """Each change is on the disk before its method returns, and so before any reply leaves."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def keep_offer(self, run: str, mask_key: str, seeds: bytes) -> None:
        """A run has one unused offer at a time."""
        with self._transaction() as db:
            db.execute("REPLACE INTO offers VALUES (?, ?, ?)", (run, mask_key, seeds))

    def spend(
        self, run: str, own: str, mask_keys: Iterable[str], context: str, query: str, terms: str
    ) -> bytes:
        """Enter a sum. Returns the seeds of the site's `own` offer, and forgets them.

        An offer that was in two sums could have one of its seeds opened in each. So this refuses
        any of the sum's `mask_keys` that it has met before, whichever site's it is.
        """
        with self._transaction() as db:
            found = db.execute(
                "SELECT seeds FROM offers WHERE run = ? AND mask_key = ?", (run, own)
            ).fetchone()
            if not found:
                raise Refused("the sum names a key that is not its latest")
            try:
                db.executemany("INSERT INTO used VALUES (?)", [(key,) for key in mask_keys])
            except sqlite3.IntegrityError:
                raise Refused("the sum names a key that was used before") from None
            db.execute("DELETE FROM offers WHERE run = ?", (run,))
            db.execute("REPLACE INTO latest VALUES (?, ?, ?, ?)", (run, context, query, terms))
        return found[0]

    def latest(self, run: str, context: str) -> tuple[str, str]:
        """The query and the terms of the run's last sum, which must have this context."""
        with self._transaction() as db:
            found = db.execute(
                "SELECT query, terms FROM latest WHERE run = ? AND context = ?", (run, context)
            ).fetchone()
        if not found:
            raise Refused("it is not in the sum that it was asked to open")
        return found

    def opened_for(self, run: str, query: str) -> list[str]:
        """The sites whose sum it has helped to open for this query, or none."""
        with self._transaction() as db:
            return _opened_for(db, run, query)

    def open_for(self, run: str, query: str, sites: list[str]) -> None:
        """The difference of a query's sums over two sets of sites would show single sites."""
        with self._transaction() as db:
            row = (run, query, json.dumps(sites))
            db.execute("INSERT OR IGNORE INTO opened VALUES (?, ?, ?)", row)
            if _opened_for(db, run, query) != sites:
                raise Refused("it has helped to open this query for another set of sites")

    def _transaction(self) -> AbstractContextManager[sqlite3.Connection]:
        return transaction(self.path, _TABLES)


@contextmanager
def transaction(path: Path, tables: str) -> Iterator[sqlite3.Connection]:
    """On a file that only its owner can read. `tables` is SQL that makes those it lacks."""
    path.touch(0o600)
    with closing(sqlite3.connect(path, timeout=60)) as db:
        db.executescript(tables)
        with db:
            db.execute("BEGIN IMMEDIATE")
            yield db


def _opened_for(db: sqlite3.Connection, run: str, query: str) -> list[str]:
    found = db.execute("SELECT sites FROM opened WHERE run = ? AND query = ?", (run, query))
    return next((json.loads(sites) for (sites,) in found), [])
