"""Starting ``celery`` commands by forking a process that has done their imports.

Those imports are most of what a short worker costs. A command that is started this way reads its
arguments, loads its app and exits as any other does. It is the child of the template, which leaves
its exit status in a folder.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

_IMPORTS = [
    "tests.support.cli",
    "celery.bin.celery",
    "celery.app.amqp",
    "celery.app.control",
    "celery.apps.worker",
    "celery.backends.base",
    "celery.concurrency.prefork",
    "celery.events.state",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "kombu.transport.virtual",
    "grpc._channel",
    "kubemq.grpc.kubemq_pb2_grpc",
]
#: Variables that begin like this differ from one command to the next, and no import reads them.
_OWN_VARIABLES = ("TEST_", "PYTEST_CURRENT_TEST")
_lock = threading.Lock()


class Forked:
    """As much of a `Popen` as the tests use. The process leads a session of its own."""

    def __init__(self, arguments, cwd, env, log):
        shared = {key: "" if key.startswith(_OWN_VARIABLES) else env[key] for key in env}
        with _lock:
            template, statuses = _template(cwd, frozenset(shared.items()))
            print(json.dumps([arguments, env, str(log)]), file=template.stdin, flush=True)
            self.pid = int(template.stdout.readline())
        self._status = Path(statuses.name, str(self.pid))
        self.returncode = None

    def poll(self):
        with contextlib.suppress(FileNotFoundError):
            self.returncode = int(os.readlink(self._status))
            self._status.unlink()
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("celery", timeout)
            time.sleep(0.01)
        return self.returncode

    def terminate(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


@functools.cache
def _template(cwd, env):
    statuses = tempfile.TemporaryDirectory()
    command, pipe = [sys.executable, "-m", __name__, statuses.name], subprocess.PIPE
    template = subprocess.Popen(command, cwd=cwd, env=dict(env), stdin=pipe, stdout=pipe, text=True)
    atexit.register(statuses.cleanup)
    atexit.register(template.stdin.close)
    return template, statuses


def _reap(*_):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            os.symlink(str(os.waitstatus_to_exitcode(ended[1])), Path(sys.argv[1], str(ended[0])))


def _serve():
    """Fork for each request, and return it in the child."""
    for name in _IMPORTS:
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, _reap)
    for request in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            print(os.getpid(), flush=True)
            return json.loads(request)
    sys.exit()


if __name__ == "__main__":
    sys.argv[1:], env, log = _serve()
    with open(os.devnull) as nothing, open(log, "a") as output:
        for number, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), number)
    os.environ.update(env)
    sys.modules["tests.support.cli"].main()
