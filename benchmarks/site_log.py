"""How a site's log does at a million lines: `python -m benchmarks.site_log DIR`.

DIR is a site that has taken part in a run. Its log is repeated in a temporary folder.
"""

import resource
import shutil
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from fedquad_flwr.deployment.node_config import SITE_FILE
from fedquad_flwr.deployment.site_log import LOG_FILE, log_unread
from fedquad_flwr.deployment.statement import statement

LINES, APPENDS = 1_000_000, 100


def main(site: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        shutil.copy(site / SITE_FILE, home)
        with (site / LOG_FILE).open() as real, (home / LOG_FILE).open("w") as long:
            long.writelines(islice(cycle(real), LINES))
        print(f"{LINES:,} lines, {(home / LOG_FILE).stat().st_size / 1e6:.0f} MB")
        log_unread(home, "this one waits for the disk to take all the lines above")
        start = time.perf_counter()
        for _ in range(APPENDS):
            log_unread(home, "a benchmark")
        print(f"a request and its reply: {1000 * (time.perf_counter() - start) / APPENDS:.1f} ms")
        start, before = time.process_time(), _peak()
        statement(home)
        print(
            f"the statement: {time.process_time() - start:.0f} s of CPU, {_peak() - before} MB more"
        )


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    main(Path(sys.argv[1]))
