"""A real KubeMQ server, run from its binary."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import urllib.request
import weakref
from pathlib import Path

from ._broker import Broker, BrokerError, Series
from ._fake.cluster import Cluster
from ._fake.front import Front
from ._fake.names import EVENTS_STORE_FOLDER, QUEUE_FOLDER
from ._settings import CURRENT, LOOPBACK, Settings, UnsupportedSetting, checked, flag, whole_number

# A restart reads every channel back, which took over a minute for 3000 of them.
_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 30.0
_LOG_LINES = 10
_TRIES_FOR_PORTS = 3
_METRICS_TIMEOUT = 30.0
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')
_FOLDERS = {"queues": QUEUE_FOLDER, "events_store": EVENTS_STORE_FOLDER}


def _reserve_port() -> int:
    """Find a free port that stays free for the seconds that the server takes to bind it.

    The kernel does not hand out a port in TIME_WAIT, yet a server may still ask for it.
    """
    with socket.create_server((LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((LOOPBACK, port)):
            listener.accept()[0].close()
    return port


def _series(line: str) -> Series:
    labels = {name: json.loads(quoted, strict=False) for name, quoted in _LABEL.findall(line)}
    return Series(labels["client_id"], labels["channel"], f"{labels['type']}/{labels['side']}")


class KubeMQProcess(Broker):
    """Runs ``binary server`` on free ports, with its store in a temporary folder.

    Ports and data outlast `stop`. The data goes at the end of a ``with`` block, or with
    this object. In the "current" profile, `address` is that of a proxy in front of the server.
    """

    def __init__(self, binary: str | os.PathLike[str], **settings: object) -> None:
        super().__init__(Settings.read(settings))
        self._environment = self._settings.server_environment()
        if self.profile == CURRENT and self._settings.tls_cert_file:
            raise UnsupportedSetting("the proxy of the current profile cannot serve TLS")
        found = shutil.which(os.path.expanduser(os.fspath(binary).strip()))
        if found is None:
            raise BrokerError(f"the KubeMQ server binary {str(binary)!r} is not an executable file")
        self._binary = os.path.abspath(found)
        self._choose_ports()
        self._has_run = False
        self._folder = Path(tempfile.mkdtemp(prefix="kubemq-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._process: subprocess.Popen[bytes] | None = None
        self._cluster = Cluster()
        self._front: Front | None = None

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self._front_port}" if self._front_port else self._direct_address

    @property
    def _direct_address(self) -> str:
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
            if not self._has_run:  # Otherwise clients know the ports that we gave it.
                self._choose_ports()
        return self._start()

    def _choose_ports(self) -> None:
        for variable in ("GRPC_PORT", "REST_PORT", "API_PORT"):
            self._environment[variable] = str(_reserve_port())
        self._front_port = _reserve_port() if self.profile == CURRENT else None

    def _start(self) -> None:
        process = self._launch()

        def check() -> None:
            if process.poll() is not None:
                log = (self._folder / "server.log").read_text("utf-8", "replace")
                summary = f"{self._binary} exited with status {process.returncode}"
                raise BrokerError("\n".join([summary, *log.splitlines()[-_LOG_LINES:]]))

        try:
            self._await_ping(_START_TIMEOUT, check)
            if self._front_port and self._front is None:
                self._front = Front(self.address, self._direct_address, self._cluster, self._depths)
        except BaseException:
            self.stop(kill=True)
            raise
        self._has_run = True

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
            # The proxy goes last, so that the server's reads are still open when it dies.
            front, self._front = self._front, None
            if front is not None:
                front.close()

    def restart(self, keep_data: bool = True, kill: bool = False) -> None:
        """Stop the server and start it again on the same ports."""
        keep_data = checked("keep_data", keep_data, flag)
        self.stop(kill=kill)
        if not keep_data:
            shutil.rmtree(self._folder)
        self.start()

    def refuse_listings(self, count: int = 1) -> None:
        """In the "current" profile, answer the next `count` channel listings with "not ready"."""
        if self.profile != CURRENT:
            raise BrokerError('only a broker with profile="current" can refuse listings')
        self._cluster.listings_to_refuse = checked("count", count, whole_number(0))

    def stored_channels(self) -> set[tuple[str, str]]:
        """Each channel in the store, as ``("queues", name)`` or ``("events_store", name)``."""
        return {
            (kind, folder.name.removeprefix(prefix))
            for kind, prefix in _FOLDERS.items()
            for folder in self.store.glob(f"*/{prefix}*")
        }

    def open_files(self) -> int:
        """How many files of its channels the server has open. This needs Linux."""
        descriptors = Path(f"/proc/{self._process.pid}/fd") if self._process else None
        if descriptors is None or not descriptors.is_dir():
            raise BrokerError("open files can be counted only on Linux, while the server runs")
        folders = []
        for descriptor in descriptors.iterdir():
            with contextlib.suppress(FileNotFoundError):  # It has just been closed.
                folders.append(descriptor.readlink().parent.name)
        return sum(folder.startswith(tuple(_FOLDERS.values())) for folder in folders)

    def metric_series(self) -> set[Series]:
        """What the server keeps metrics for. It records a call a moment after it answers it."""
        url = f"http://{LOOPBACK}:{self._environment['API_PORT']}/metrics"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, timeout=_METRICS_TIMEOUT) as reply:
                lines = reply.read().decode().split("\n")
        except OSError as error:
            raise BrokerError(f"cannot read {url}: {error}") from None
        return {_series(line) for line in lines if line.startswith("kubemq_")}

    def _depths(self, kind: str) -> dict[str, int]:
        """The names come from the store, because QueuesInfo trims them. It keeps their order."""
        queues = self._queues() if kind == "queues" else []
        waiting: dict[str, list[int]] = {}
        for queue in queues:
            waiting.setdefault(queue.Name, []).append(queue.Waiting)
        names = sorted(name for each, name in self.stored_channels() if each == kind)
        return {name: (waiting.get(name.strip(QUEUE_FOLDER)) or [0]).pop(0) for name in names}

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
