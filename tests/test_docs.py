"""The Python samples of the manual and the READMEs run, and the manual lists every option."""

import dataclasses
import os
import re
import subprocess
import sys

import kombu
import pytest

from kubemq_celery._model.settings import TransportSettings
from kubemq_celery_backend._settings import BackendSettings
from tests.support.deployment import ROOT

#: Has a sample's app read its URLs and options, without connecting.
CHECK_SETTINGS = """
if "app" in globals():
    import warnings
    warnings.simplefilter("error", UserWarning)
    app.connection_for_write().as_uri(), app.backend
"""


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


@pytest.mark.parametrize(
    "page", sorted(filter(samples, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_samples_run(page, own_broker, tmp_path):
    def write(name, source):
        (tmp_path / name).write_text(source.replace("localhost:50000", own_broker.address))

    def python(*arguments):
        env = {**os.environ, "PYTHONPATH": str(ROOT / "examples" / "testing")}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=env, timeout=120)
        assert done.returncode == 0

    write("tasks.py", samples(ROOT / "docs" / "index.md")[0])
    for name in ("ca.pem", "client.pem", "client.key"):
        write(name, "")
    tests = [each for each in samples(page) if re.search(r"def test_|@pytest\.", each)]
    if tests:
        write("test_samples.py", "\n".join(["import pytest", *tests]))
        python("-m", "pytest", "--kubemq=fake", "test_samples.py")
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--pool=solo"]
    with subprocess.Popen(command, cwd=tmp_path) as worker:
        try:
            for script in (each for each in samples(page) if each not in tests):
                if ".batch()" in script and not hasattr(kombu.Producer, "batch"):
                    continue  # It needs Kombu 5.7, as its page says.
                write("sample.py", script + CHECK_SETTINGS)
                python("sample.py")
        finally:
            worker.kill()


@pytest.mark.parametrize("settings", [TransportSettings, BackendSettings])
def test_every_option_is_listed(settings):
    options = {each.name for each in dataclasses.fields(settings) if each.metadata}
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "options.md").read_text()))
    assert options | settings.OBSOLETE.keys() <= listed
