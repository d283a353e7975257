"""All the figures of docs/results.md, on default settings. It needs Linux and redis-server.

KUBEMQ_SERVER_BIN=/path/to/kubemq python -m benchmarks.result_run
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from . import result_scale, servers

TARGETS = {"kubemq": servers.kubemq, "redis": servers.redis}
#: These run in turn on each target, and are repeated.
COMPARED = ["drain", "short-drain", "round-trip", "chord", "large-chord", "revoke", "aget"]


def run_apart(name, target):
    """Run a measure of `result_speed` in a new process, on a new server."""
    with TARGETS[target]() as url, tempfile.TemporaryDirectory() as folder:
        config = json.dumps({"broker_url": url, "result_backend": url})
        env = {**os.environ, "BENCH_CONFIG": config, "BENCH_FOLDER": folder}
        command = [sys.executable, "-m", "benchmarks.result_speed", name]
        return json.loads(subprocess.check_output(command, env=env))


def cell(values):
    if not values:
        return "–"
    return f"{statistics.median(values):,.4g} ({min(values):,.4g}–{max(values):,.4g})"


def compare(names, rounds):
    print("| Median (range) | KubeMQ | Redis |\n|---|---|---|")
    for name in names:
        figures = {}
        for target in (["kubemq"] if name == "aget" else list(TARGETS)) * rounds:
            for label, value in run_apart(name, target).items():
                figures.setdefault(label, {}).setdefault(target, []).append(value)
        for label, values in figures.items():
            print(f"| {label} | {' | '.join(cell(values.get(e)) for e in TARGETS)} |", flush=True)


def main():
    names = [*COMPARED, *result_scale.MEASURES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=names, default=names, nargs="+", type=str.lower)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--results", type=int, default=1_000_000, help="for the measure 'store'")
    options = parser.parse_args()
    compared = [name for name in options.only if name in COMPARED]
    if missing := servers.missing(TARGETS if compared else ["kubemq"]):
        sys.exit("\n".join(missing))
    if compared:
        compare(compared, options.rounds)
    for name in options.only:
        if name not in COMPARED:
            print()
            result_scale.run(name, options.results)


if __name__ == "__main__":
    main()
