"""A real KubeMQ server, run in Docker by testcontainers."""

import os
from collections.abc import Mapping
from typing import Any

from ._broker import Broker, BrokerError
from ._settings import DEFAULT_PORT, Settings, UnsupportedSetting, checked, text

COMMUNITY_IMAGE = "kubemq/kubemq-community:latest"

# What KubeMQ's commercial images read their licence from. The community image needs none.
_LICENCE_VARIABLES = ("KUBEMQ_LICENSE_KEY", "KUBEMQ_LICENSE_DATA", "KUBEMQ_TOKEN")
_LICENCE_FILE_VARIABLE = "KUBEMQ_LICENSE_FILE"
_LICENCE_FILE_INSIDE = "/kubemq-license"
_START_TIMEOUT = 60.0
_LOG_LINES = 20


class KubeMQContainer(Broker):
    """Runs a KubeMQ image, with the licence variables of this process and those in `env`.

    Each `start` makes a new container, with an empty store and a new port.
    """

    def __init__(
        self,
        image: str = COMMUNITY_IMAGE,
        *,
        env: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        super().__init__(Settings.read(settings))
        if self._settings.tls_cert_file:
            raise UnsupportedSetting("a container cannot be given tls_cert_file")
        self._image = checked("image", image, text)
        names = (*_LICENCE_VARIABLES, _LICENCE_FILE_VARIABLE)
        self._environment = {
            **{name: value for name in names if (value := os.environ.get(name, "").strip())},
            **self._settings.server_environment(),
            **{name: str(value) for name, value in (env or {}).items()},
        }
        self._container: Any = None
        self._address = ""

    @property
    def address(self) -> str:
        if not self._address:
            raise BrokerError("the container has no address until it is started")
        return self._address

    def start(self) -> None:
        if self._container is not None:
            return
        try:
            from docker.errors import DockerException  # type: ignore[import-untyped]
            from testcontainers.core.container import DockerContainer
        except ImportError:
            raise BrokerError(
                "a KubeMQ container needs testcontainers: install pytest-kubemq[container]"
            ) from None
        environment, volumes = self._mounts()
        try:
            container = DockerContainer(self._image).with_exposed_ports(DEFAULT_PORT)
            for name, value in environment.items():
                container.with_env(name, value)
            for outside, inside in volumes.items():
                container.with_volume_mapping(outside, inside, "ro")
            container.start()
        except (DockerException, OSError) as error:
            reason = " ".join(str(error).split())
            raise BrokerError(
                f"cannot run {self._image}; is Docker installed and running? {reason}"
            ) from None
        self._container = container
        try:
            host = container.get_container_host_ip()
            self._address = f"{host}:{container.get_exposed_port(DEFAULT_PORT)}"
            self._await_ping(_START_TIMEOUT, self._check_running)
        except (BrokerError, DockerException, OSError) as error:
            try:
                log = container.get_wrapped_container().logs(tail=_LOG_LINES)
            finally:
                self.stop()
            raise BrokerError(f"{error}\n{log.decode(errors='replace')}") from None
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            container.stop()

    def _mounts(self) -> tuple[dict[str, str], dict[str, str]]:
        """The environment and volumes: a licence file is on this side, so it must be mounted."""
        path = self._environment.get(_LICENCE_FILE_VARIABLE)
        if path is None:
            return self._environment, {}
        if not os.path.isfile(path):
            raise BrokerError(f"{_LICENCE_FILE_VARIABLE} must be an existing file, not {path!r}")
        environment = {**self._environment, _LICENCE_FILE_VARIABLE: _LICENCE_FILE_INSIDE}
        return environment, {os.path.abspath(path): _LICENCE_FILE_INSIDE}

    def _check_running(self) -> None:
        container = self._container.get_wrapped_container()
        container.reload()
        if container.status in ("exited", "dead"):
            raise BrokerError(f"{self._image} exited before it answered Ping")
