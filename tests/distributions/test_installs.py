"""Each distribution works in a new environment with only what it declares: ``make installs``.

Wheels come from dist/, and git URLs name the last commit of this checkout.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
import venv
import zipfile
from urllib.parse import quote

import pytest

from tests.support.deployment import ROOT
from tests.support.programs import ADDS_ON_A_WORKER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

COMMON, TRANSPORT, BACKEND, PLUGIN = FOLDERS = {
    "kubemq-celery-common": "common",
    "kubemq-celery-transport": "transport",
    "kubemq-celery-backend": "result-backend",
    "pytest-kubemq": "pytest-kubemq",
}


def built(name, suffix):
    (path,) = ROOT.glob(f"dist/{name.replace('-', '_')}-*{suffix}")
    return path


def wheel_url(name):
    return built(name, ".whl").as_uri()


def git_url(name):
    # pip 23 refuses a named requirement whose git URL has no host.
    return f"git+file://localhost{quote(str(ROOT))}#subdirectory=packages/{FOLDERS[name]}"


class Environment:
    def __init__(self, folder, locate, installer="pip"):
        self.folder, self._locate, self._installer = folder, locate, installer
        self._python = folder / "venv" / "bin" / "python"
        venv.create(folder / "venv", symlinks=True)
        # These say where our own dependencies are, so that no index is asked for them.
        self._constraints = folder / "constraints.txt"
        self._constraints.write_text("".join(f"{n} @ {locate(n)}\n" for n in (COMMON, BACKEND)))

    def install(self, *requirements):
        """Return the names of everything that is installed afterwards."""
        pip = (sys.executable, "-m", "pip", "--python", self._python)
        install = (*pip, "install", "--no-compile", "-c", self._constraints)
        if self._installer == "uv":
            install = (sys.executable, "-m", "uv", "pip", "install", "--python", self._python)
        located = [
            f"{each} @ {self._locate(name)}" if (name := each.split("[")[0]) in FOLDERS else each
            for each in requirements
        ]
        self._run(*install, *located)
        return {each["name"] for each in json.loads(self._run(*pip, "list", "--format=json"))}

    def python(self, *arguments):
        return self._run(self._python, "-I", *arguments)

    def start(self, *arguments):
        return subprocess.Popen([self._python, "-I", *arguments], cwd=self.folder)

    def script(self, source, *arguments):
        return self.python("-c", textwrap.dedent(source), *arguments).strip()

    def _run(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(params=[wheel_url, git_url], ids=["wheel", "git"])
def environment(request, tmp_path):
    return Environment(tmp_path, request.param)


def test_the_transport_works_with_bare_kombu(environment, kubemq_url, kubemq_prefix):
    assert not environment.install(TRANSPORT) & {"celery", BACKEND, PLUGIN}
    source = """
        import sys, kombu

        with kombu.Connection(sys.argv[1]) as connection:
            with connection.SimpleQueue(sys.argv[2] + "queue") as queue:
                queue.put("hello")
                message = queue.get(timeout=30)
                message.ack()
        print(message.payload)
    """
    assert environment.script(source, kubemq_url, kubemq_prefix) == "hello"


def test_the_backend_extra_brings_all_that_a_task_needs(environment, kubemq_url, kubemq_prefix):
    assert {BACKEND, "celery"} <= environment.install(f"{TRANSPORT}[backend]")
    assert environment.script(ADDS_ON_A_WORKER, kubemq_url, kubemq_prefix) == "10"
    assert "doctor" in environment.python("-m", "celery", "kubemq", "--help")


TASKS = """
import celery

app = celery.Celery("tasks", broker="{url}", backend="{url}")

@app.task
def add(x, y):
    return x + y
"""


@pytest.mark.parametrize("celery", ["celery==5.4.0 kombu==5.4.0", "celery"], ids=["old", "new"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("locate", [wheel_url, git_url], ids=["wheel", "git"])
def test_a_url_is_all_that_a_program_needs(
    locate, installer, celery, kubemq_url, kubemq_prefix, tmp_path
):
    environment = Environment(tmp_path, locate, installer)
    environment.install(COMMON, TRANSPORT, BACKEND, *celery.split())
    url = f"{kubemq_url}/{kubemq_prefix}production"
    (tmp_path / "tasks.py").write_text(TASKS.format(url=url))
    with environment.start("-m", "celery", "-A", "tasks", "worker", "-P", "solo") as worker:
        try:
            source = "import sys; sys.path.append(''); import tasks\n"
            assert environment.script(source + "print(tasks.add.delay(4, 6).get(60))") == "10"
            ping = ("-m", "celery", "-b", url, "inspect", "ping", "--timeout", "5")
            assert "1 node online" in environment.python(*ping)
        finally:
            worker.kill()


def test_the_backend_works_alone_through_its_entry_point(environment, kubemq_url, kubemq_prefix):
    assert not environment.install(BACKEND) & {TRANSPORT, PLUGIN}
    source = """
        import sys, celery

        writer, reader = (celery.Celery(broker="memory://", backend=sys.argv[1]) for _ in "ab")
        writer.backend.mark_as_done(sys.argv[2], 10)
        print(reader.AsyncResult(sys.argv[2]).get(timeout=30))
    """
    assert environment.script(source, kubemq_url, kubemq_prefix) == "10"


def test_the_plugin_works_alone(environment):
    assert not environment.install(PLUGIN) & {"celery", "kombu", "testcontainers", COMMON}
    source = """
        from kubemq import QueueMessage, QueuesClient

        def test_it(kubemq_broker):
            with QueuesClient(kubemq_broker.address, client_id="shop") as client:
                client.send_queue_message(QueueMessage("orders", body=b"A-17"))
            assert kubemq_broker.channels() == ["orders"]
    """
    (environment.folder / "test_it.py").write_text(textwrap.dedent(source))
    assert "1 passed" in environment.python("-m", "pytest", "--kubemq=fake", "test_it.py")


def test_the_sample_project_passes_outside_the_checkout(tmp_path):
    environment = Environment(tmp_path, wheel_url)
    environment.install(PLUGIN, f"{TRANSPORT}[backend]", "pytest-xdist")
    shutil.copytree(ROOT / "examples" / "testing", tmp_path / "project")
    for options in (["-p", "pytest_kubemq"], ["-n", "2"]):
        report = environment.python("-m", "pytest", "--kubemq=fake", *options, "project")
        assert re.search(r"= 2\d passed", report), report


@pytest.mark.parametrize("name", FOLDERS)
def test_the_wheel_and_the_sdist_hold_the_source_and_the_licence(name):
    src = ROOT / "packages" / FOLDERS[name] / "src"
    (marker,) = src.glob("*/py.typed")
    paths = (marker, *src.rglob("*.py"), *src.glob("*.pth"))
    source = {str(path.relative_to(src)) for path in paths}

    with zipfile.ZipFile(built(name, ".whl")) as wheel:
        files = wheel.namelist()
    assert {path for path in files if ".dist-info/" not in path} == source
    assert any(path.endswith(".dist-info/licenses/LICENSE") for path in files)

    with tarfile.open(built(name, ".tar.gz")) as sdist:
        files = {path.partition("/")[2] for path in sdist.getnames()}
    metadata = {"LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert files == metadata | {f"src/{path}" for path in source}
