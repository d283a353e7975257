"""Running workers for a measure, and reading their ledger."""

import contextlib
import os
import sys
import time

from .app import ENTRY, FOLDER, LEDGER
from .servers import running


def wait_until(condition, timeout=900):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError((FOLDER / "log").read_text()[-2000:])
        time.sleep(0.05)


@contextlib.contextmanager
def workers(count=1, queues=(), pool=("-c", "2")):
    """Yield the process IDs of workers, by default with two children, once they are ready."""
    command = [sys.executable, "-m", "celery", "-A", "benchmarks.app", "worker", *pool]
    command += ["-Q", ",".join(queues)] if queues else []
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((FOLDER / "log").open("a"))
        pids = [
            stack.enter_context(running([*command, "-n", f"w{n}"], stdout=log, stderr=log)).pid
            for n in range(count)
        ]
        wait_until(lambda: all((FOLDER / f"{pid}.ready").exists() for pid in pids), 120)
        yield pids


def started():
    return os.fstat(LEDGER).st_size // ENTRY.size


def ledger(count):
    """Wait for `count` tasks to start, and return when each was sent and started."""
    wait_until(lambda: started() >= count)
    return list(ENTRY.iter_unpack(os.pread(LEDGER, count * ENTRY.size, 0)))
