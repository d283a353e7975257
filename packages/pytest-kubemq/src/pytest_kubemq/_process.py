"""A real KubeMQ server, run from its binary."""

import os
import shutil
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path

from ._broker import Broker, BrokerError
from ._settings import LOOPBACK, Settings, checked, flag

# A restart reads every channel back, which took over a minute for 3000 of them.
_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 30.0
_LOG_LINES = 10
_TRIES_FOR_PORTS = 3


def _reserve_port() -> int:
    """Find a free port that stays free for the seconds that the server takes to bind it.

    The kernel does not hand out a port in TIME_WAIT, yet a server may still ask for it.
    """
    with socket.create_server((LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((LOOPBACK, port)):
            listener.accept()[0].close()
    return port


class KubeMQProcess(Broker):
    """Runs ``binary server`` on free ports, with its store in a temporary folder.

    Ports and data outlast `stop`. The data goes at the end of a ``with`` block, or with
    this object.
    """

    def __init__(self, binary: str | os.PathLike[str], **settings: object) -> None:
        super().__init__(Settings.read(settings))
        self._environment = self._settings.server_environment()
        found = shutil.which(os.path.expanduser(os.fspath(binary).strip()))
        if found is None:
            raise BrokerError(f"the KubeMQ server binary {str(binary)!r} is not an executable file")
        self._binary = os.path.abspath(found)
        for variable in ("GRPC_PORT", "REST_PORT", "API_PORT"):
            self._environment[variable] = str(_reserve_port())
        self._folder = Path(tempfile.mkdtemp(prefix="kubemq-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self._environment['GRPC_PORT']}"

    @property
    def store(self) -> Path:
        """The server's ``store`` folder."""
        return self._folder / "store"

    def start(self) -> None:
        # The server picks two ports of its own a second before it binds them, and exits if
        # another socket got there first. It picks others when it is started again.
        for _ in range(_TRIES_FOR_PORTS - 1):
            try:
                return self._start()
            except BrokerError as error:
                if "address already in use" not in str(error):
                    raise
        return self._start()

    def _start(self) -> None:
        process = self._launch()

        def check() -> None:
            if process.poll() is not None:
                log = (self._folder / "server.log").read_text("utf-8", "replace")
                summary = f"{self._binary} exited with status {process.returncode}"
                raise BrokerError("\n".join([summary, *log.splitlines()[-_LOG_LINES:]]))

        try:
            self._await_ping(_START_TIMEOUT, check)
        except BaseException:
            self.stop(kill=True)
            raise

    def stop(self, *, kill: bool = False) -> None:
        """Stop the server with SIGTERM, or with SIGKILL if `kill` is true."""
        kill = checked("kill", kill, flag)
        process, self._process = self._process, None
        if process is None:
            return
        try:
            if not kill:
                process.terminate()
                process.wait(_STOP_TIMEOUT)
        finally:
            process.kill()
            process.wait()

    def restart(self, keep_data: bool = True, kill: bool = False) -> None:
        """Stop the server and start it again on the same ports."""
        keep_data = checked("keep_data", keep_data, flag)
        self.stop(kill=kill)
        if not keep_data:
            shutil.rmtree(self._folder)
        self.start()

    def __exit__(self, *exc_info: object) -> None:
        # A clean shutdown takes over a second, to save a store that nobody will read.
        self.stop(kill=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _launch(self) -> "subprocess.Popen[bytes]":
        """Begin to start the server, without waiting for it."""
        if self._process is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with open(self._folder / "server.log", "wb") as log:
                self._process = subprocess.Popen(
                    [self._binary, "server"],
                    cwd=self._folder,
                    env={**os.environ, **self._environment},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
            weakref.finalize(self, self._process.kill)
        return self._process
