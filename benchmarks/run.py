"""``make bench``: Celery on KubeMQ, Redis and RabbitMQ, interleaved and repeated. Linux only."""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.proxy import delaying

from . import report, servers

#: Each measure of measures.py, with its rounds.
ROUNDS = {
    "latency": 5,
    # A change in the machine's speed moves one round by more than the brokers differ.
    "publish": 15,
    **dict.fromkeys(["drain", "workers-2", "workers-4", "workers-8", "burst"], 5),
    **dict.fromkeys(["network-1", "network-4", "one-eta", "late-acks", "results"], 3),
    **dict.fromkeys(["slow-1", "slow-2", "slow-4", "backlog-10k", "backlog-100k"], 3),
    **dict.fromkeys(["1kb", "1mb", "spread", "chords", "idle", "imports"], 3),
}
#: For the measures across a network: the seconds each way, and each consumer's prefetch.
NETWORKS = {"network-1": (0.002, 1), "network-4": (0.005, 4)}


def measure(name, url):
    if name not in NETWORKS:
        return run_measure(name, url, task_acks_late=name == "late-acks")
    (scheme, address), (delay, prefetch) = url.split("://"), NETWORKS[name]
    with delaying(address, delay) as far:
        settings = {"task_acks_late": True, "worker_prefetch_multiplier": prefetch}
        return run_measure(name, f"{scheme}://{far}", **settings)


def run_measure(name, url, **settings):
    """Run one measure, in a process that has loaded no other broker's client."""
    config = {
        "broker_url": url,
        "result_backend": "rpc://" if url.startswith("amqp") else url,
        "task_default_queue": f"bench-{secrets.token_hex(4)}",
        **settings,
    }
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "BENCH_CONFIG": json.dumps(config), "BENCH_FOLDER": folder}
        command = [sys.executable, "-m", "benchmarks.measures", name]
        return json.loads(subprocess.check_output(command, env=env))


def collect(rounds, brokers, profile):
    figures = {}
    with contextlib.ExitStack() as stack:
        # RabbitMQ is slow to start. The others start afresh for each run.
        rabbitmq = "rabbitmq" in brokers and stack.enter_context(servers.rabbitmq())
        starters = {
            "kubemq": lambda: servers.kubemq(profile),
            "redis": servers.redis,
            "rabbitmq": lambda: contextlib.nullcontext(rabbitmq),
        }
        for name, count in rounds.items():
            for number in range(count):
                first = number % len(brokers)
                for broker in brokers[first:] + brokers[:first]:
                    print(f"{name}, round {number + 1} of {count}, {broker}", file=sys.stderr)
                    with starters[broker]() as url:
                        for label, value in measure(name, url).items():
                            figures.setdefault(label, {}).setdefault(broker, []).append(value)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    many = {"nargs": "+", "type": lambda text: text.strip().lower()}
    parser.add_argument("--only", choices=list(ROUNDS), default=list(ROUNDS), **many)
    parser.add_argument("--brokers", choices=list(report.NAMES), default=list(report.NAMES), **many)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N")
    parser.add_argument("--profile", choices=["community", "current"], default="community")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="FOLDER")
    options = parser.parse_args()
    if missing := servers.missing(options.brokers):
        sys.exit("\n".join(missing))
    rounds = {name: options.rounds or ROUNDS[name] for name in options.only}
    figures = collect(rounds, options.brokers, options.profile)
    print(table := report.table(figures))
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "figures.json").write_text(json.dumps(figures, indent=1))
    (options.output / "table.md").write_text(f"{table}\n")
    if figures:
        report.chart(figures, options.output / "chart.png")
    print(f"\nThe figures, the table and the chart are in {options.output}")


if __name__ == "__main__":
    main()
