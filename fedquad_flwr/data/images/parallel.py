"""Work on all cores, in order, from any thread of any program.

Small images are decoded mostly under the GIL, so threads aren't enough. multiprocessing won't do
either: a fork copies the locks that torch and gRPC hold, and a spawn runs the user's script again.
joblib starts more slowly, decodes without waiting for the reader, and leaves its workers running
after kill -9. These workers are plain interpreters on a pipe, and end when it closes.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.hardware import cores

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 16
# Tasks run in threads at first, for so many and for so long, and a small job starts no process.
IN_PROCESS, IN_PROCESS_SECONDS = 8, 0.5
START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def parallel_map(
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result. Only a few tasks are taken ahead of the reader."""
    workers: dict[int, subprocess.Popen[bytes]] = {}

    def remotely(task: Task) -> Result:
        if (thread := threading.get_ident()) not in workers:
            workers[thread] = _start()
        return _ask(workers[thread], (function, task))

    count, until = min(cores(), MAX_WORKERS), time.monotonic() + IN_PROCESS_SECONDS
    threads = ThreadPoolExecutor(count)
    ahead: deque[tuple[Task, Future[Result]]] = deque()
    try:
        for number, task in enumerate(tasks):
            here = number < IN_PROCESS or time.monotonic() < until or count == 1
            ahead.append((task, threads.submit(function if here else remotely, task)))
            if len(ahead) > 4 * count:
                task, future = ahead.popleft()
                yield task, future.result()
        for task, future in ahead:
            yield task, future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers.values():
            with contextlib.suppress(OSError), worker:
                worker.kill()


def serve() -> None:
    """A worker's main loop: run each pickled task from stdin, and reply on stdout."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, task = pickle.load(sys.stdin.buffer)
            pickle.dump(function(task), replies, protocol=5)
            replies.flush()
    os._exit(0)  # the reader has gone, so there is nothing to flush


def _start() -> subprocess.Popen[bytes]:
    # Workers must run this very code, even if its folder has since left the path.
    ours, paths = str(Path(__file__).parents[3]), list(map(str, sys.path))
    return subprocess.Popen(
        [sys.executable, "-c", START, *([] if ours in paths else [ours]), *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def _ask(worker: subprocess.Popen[bytes], request: object) -> Any:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(request, worker.stdin, protocol=5)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        raise FedQuadError("a process that decodes images died: is memory short?") from error
