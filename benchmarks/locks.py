"""What a lock costs, in time and in the server's files: ``python -m benchmarks.locks``."""

import argparse
import os
import statistics
import time

from celery import Celery

from kubemq_celery_backend import lock
from pytest_kubemq import FakeKubeMQ, KubeMQProcess


def take(app, keys):
    """Return the milliseconds that it took to take and release each key."""
    times = []
    for key in keys:
        started = time.perf_counter()
        with lock(app, key):
            pass
        times.append((time.perf_counter() - started) * 1000)
    return times


def measure(new_server, takes, distinct):
    with new_server() as server, Celery(backend=server.url, set_as_current=False) as app:
        times = take(app, (str(each % distinct) for each in range(takes)))
        return (
            f"| {takes:,} | {distinct:,} | {statistics.median(times):.1f} "
            f"| {statistics.quantiles(times, n=100)[-1]:.1f} | {server.open_files()} "
            f"| {len(server.stored_channels())} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fake", action="store_true", help="instead of KUBEMQ_SERVER_BIN")
    parser.add_argument("--profile", choices=["community", "current"], default="community")
    parser.add_argument("--takes", type=int, default=10_000)
    options = parser.parse_args()
    if not (options.fake or (binary := os.environ.get("KUBEMQ_SERVER_BIN"))):
        parser.error("set KUBEMQ_SERVER_BIN to the server's binary, or give --fake")

    def new_server():
        if options.fake:
            return FakeKubeMQ(profile=options.profile)
        return KubeMQProcess(binary, profile=options.profile)

    print("| Takes | Keys | Median, ms | p99, ms | Open files | Channels |\n" + "|---" * 6 + "|")
    for takes, distinct in [(100, 100), (options.takes, 100), (options.takes, options.takes)]:
        print(measure(new_server, takes, distinct), flush=True)


if __name__ == "__main__":
    main()
