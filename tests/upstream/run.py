"""Run Celery's integration suite and Kombu's shared transport cases, from their own sources.

The source distributions of the installed versions are downloaded into build/. Each test class
gets its own process and fresh servers, since one wedged worker would stall all later tests.
"""

import argparse
import ast
import contextlib
import os
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

from benchmarks import servers
from pytest_kubemq import FakeKubeMQ

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "upstream"
CELERY_FILES = ["test_canvas.py", "test_tasks.py", "test_inspect.py"]
CLASS_TIMEOUT = 1800
#: Classes that run at once. They mostly sleep.
JOBS = 3


def source_of(project):
    name = f"{project}-{version(project)}"
    if not (BUILD / name).exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", BUILD]
        wanted = f"{project}=={version(project)}"
        subprocess.run([*download, "--no-binary", project, wanted], check=True)
        with tarfile.open(BUILD / f"{name}.tar.gz") as archive:
            # Only the tests, so that they import the installed package.
            tests = [each for each in archive if each.name.startswith(f"{name}/t/")]
            archive.extractall(BUILD, tests, filter="data")
    return BUILD / name


def classes_in(path):
    nodes = ast.parse(path.read_text()).body
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    return [f"{path}::{name}" for name in names if name.startswith("test_")]


@contextlib.contextmanager
def broker_url(target, profile, redis_url):
    if target == "fake":
        with FakeKubeMQ(profile=profile) as broker:
            yield broker.url
    elif target == "process":
        with servers.kubemq(profile) as url:
            yield url
    else:
        yield redis_url if target == "redis" else target


def run_class(node, source, options, reports):
    """Return each test's outcome. Celery marks many of its tests to be rerun; here none is."""
    name = node.rpartition("::")[2]
    report = reports / f"{name}.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", node, "-v", "-ra", f"--junitxml={report}"]
    command += ["-c", HERE / "pytest.ini", f"--rootdir={source}", "-k", options.k]
    command += ["-p", "celery.contrib.pytest", "-p", "kubemq_celery", "-p", "redis_alias"]
    command += ["-p", "result_layout"]
    # Celery's test tasks keep notes in Redis, whatever the broker.
    with servers.redis() as redis_url, broker_url(options.on, options.profile, redis_url) as url:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(source), str(HERE), *sys.path[1:]]),
            "TEST_BROKER": url,
            "TEST_BACKEND": f"redis-by-name+{url}" if options.unskip else url,
            "TEST_RESULT_LAYOUT": options.layout,
            "REDIS_HOST": "127.0.0.1",
            "REDIS_PORT": str(urlsplit(redis_url).port),
        }
        with (
            (reports / f"{name}.log").open("w") as log,
            servers.running(command, cwd=source, env=environment, stdout=log, stderr=log) as pytest,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            pytest.wait(CLASS_TIMEOUT)
    if not report.exists():
        return {name: "failed"}
    cases = ElementTree.parse(report).iter("testcase")
    return {f"{name}::{case.get('name')}": outcome_of(case) for case in cases}


def outcome_of(case):
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if (skipped := case.find("skipped")) is None:
        return "passed"
    return "xfailed" if skipped.get("type") == "pytest.xfail" else "skipped"


def run_suite(project, options):
    source = source_of(project)
    files = [source / "t" / "integration" / name for name in CELERY_FILES]
    files = files if project == "celery" else [HERE / "kombu_cases.py"]
    label = "server" if "://" in options.on else options.on
    label += "" if options.layout == "auto" else f"-{options.layout}"
    label += "" if options.profile == "community" else f"-{options.profile}"
    reports = BUILD / "reports" / f"{project}-{label}{'-unskip' if options.unskip else ''}"
    reports.mkdir(parents=True, exist_ok=True)
    classes = {node.rpartition("::")[2]: node for path in files for node in classes_in(path)}
    names = [name for name in classes if not options.only or name in options.only]
    outcomes = {}
    with ThreadPoolExecutor(JOBS) as pool:
        runs = pool.map(lambda name: run_class(classes[name], source, options, reports), names)
        for name, found in zip(names, runs, strict=True):
            print(f"{project} {name}: {summary(found)}", flush=True)
            outcomes.update(found)
    failed = [name for name, outcome in outcomes.items() if outcome == "failed"]
    for name in failed:
        print(f"FAILED {name}")
    print(f"{source.name} on {label}: {summary(outcomes)}. Logs are in {reports}", flush=True)
    return bool(outcomes) and not failed


def summary(outcomes):
    counts = sorted(Counter(outcomes.values()).items())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no tests"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--on",
        default="fake",
        type=str.strip,
        help="fake (the default), process (runs KUBEMQ_SERVER_BIN), redis, "
        "or the kubemq:// URL of a server that nothing else uses",
    )
    parser.add_argument(
        "--suite", choices=["celery", "kombu"], type=str.lower, help="default: both"
    )
    parser.add_argument("--only", nargs="+", metavar="CLASS", help="run only these test classes")
    parser.add_argument("-k", default="", help="passed on to pytest")
    parser.add_argument(
        "--unskip",
        action="store_true",
        help="also run the cases that skip themselves unless the backend's URL starts with redis",
    )
    parser.add_argument(
        "--layout",
        choices=["auto", "per-task", "shared"],
        default="auto",
        type=lambda text: text.strip().lower(),
        help="the backend's result_layout",
    )
    parser.add_argument(
        "--profile",
        choices=["community", "current"],
        default="community",
        type=lambda text: text.strip().lower(),
        help="the kind of server that --on fake or --on process imitates",
    )
    options = parser.parse_args()
    if "://" not in options.on:
        options.on = options.on.lower()
        if options.on not in ("fake", "process", "redis"):
            parser.error(f"--on takes fake, process, redis or a URL, not {options.on!r}")
    if options.on == "process" and not os.environ.get("KUBEMQ_SERVER_BIN"):
        parser.error("--on process needs the server's path in KUBEMQ_SERVER_BIN")
    if options.on == "redis" and (options.unskip or options.layout != "auto"):
        parser.error("--unskip and --layout are for KubeMQ")
    if not shutil.which("redis-server"):
        parser.error("redis-server is not installed, and Celery's test tasks keep notes in Redis")
    suites = [options.suite] if options.suite else ["kombu", "celery"]
    passed = [run_suite(project, options) for project in suites]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
