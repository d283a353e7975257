"""How long pytest takes over tests that each run one task through `kubemq_celery_worker`.

python -m benchmarks.kit_speed [--tests 100] [--runs 3] [--kubemq MODE]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES = {
    "pytest.ini": "[pytest]\nkubemq_app = shop:app\n",
    "shop.py": """
from celery import Celery

app = Celery("shop", broker="memory://", task_routes={"shop.remind": {"queue": "mail"}})

@app.task
def remind(order):
    return order
""",
    "test_shop.py": """
import pytest, shop

@pytest.mark.parametrize("order", range(TESTS))
def test_a_task(kubemq_celery_worker, order):
    assert shop.remind.delay(order).get(timeout=30) == order
""",
}


def time_pytest(folder: str, mode: str) -> float:
    """Return the seconds from the start of the process to its end."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", f"--kubemq={mode}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kubemq", default="fake", metavar="MODE")
    options = parser.parse_args()
    if min(options.tests, options.runs) < 1:
        parser.error("--tests and --runs must be 1 or more")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text.replace("TESTS", str(options.tests)))
        times = [time_pytest(folder, options.kubemq) for _ in range(options.runs)]
    cpu = (os.times().children_user + os.times().children_system) / options.runs
    print(
        f"{options.tests} tests on {options.kubemq}: {statistics.median(times):.1f} s "
        f"(median of {options.runs}; {min(times):.1f} to {max(times):.1f}), {cpu:.1f} s of CPU"
    )


if __name__ == "__main__":
    main()
