"""The choice of broker, and how each choice supplies one to a test."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ._settings import COMMUNITY, DEFAULT_PORT, Settings, UnsupportedSetting

if TYPE_CHECKING:
    from ._broker import Broker
    from ._process import KubeMQProcess

BINARY_VARIABLE = "KUBEMQ_SERVER_BIN"
IMAGE_VARIABLE = "KUBEMQ_IMAGE"


def read_mode(value: str) -> str:
    """Return ``fake``, ``process``, ``container`` or a clean ``HOST:PORT``."""
    mode = value.strip().lower()
    if mode == "process" and not os.environ.get(BINARY_VARIABLE, "").strip():
        raise ValueError(f"the process mode needs the server's path in {BINARY_VARIABLE}")
    if mode in ("fake", "process", "container"):
        return mode
    address = mode.removeprefix("kubemq://").rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        plain = parts.netloc == address and not set(address) & set("@ ")
        # A bare word is more likely a misspelt mode than a host.
        if plain and parts.hostname and (parts.port or address != mode.rstrip("/")):
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            return f"{host}:{parts.port or DEFAULT_PORT}"
    raise ValueError(f"expected fake, process, container or HOST:PORT, not {value!r}")


@dataclasses.dataclass
class Supplier:
    """Supplies the brokers of one pytest process. Brokers are imported only when one is needed."""

    mode: str
    profile: str = COMMUNITY
    _shared: "Broker | None" = None
    _spare: "KubeMQProcess | None" = None

    @contextlib.contextmanager
    def broker(self, settings: Mapping[str, object]) -> Iterator["Broker"]:
        """A running broker, or UnsupportedSetting if this mode has none with such settings."""
        settings = {**settings, "profile": settings.get("profile") or self.profile}
        wanted, usual = Settings.read(settings), Settings.read(self._usual)
        changed = [name for name, value in vars(wanted).items() if value != getattr(usual, name)]
        if self.mode == "fake":
            from ._fake.server import FakeKubeMQ

            own: Broker = FakeKubeMQ(0, **settings)  # type: ignore[arg-type]
        elif self.mode == "process":
            own = self._process(settings) if changed else self._default_process()
        elif not changed:
            yield self._shared_broker()
            return
        elif "profile" in changed:
            raise UnsupportedSetting(f"needs a {wanted.profile} server, not a {self.profile} one")
        elif self.mode == "container":
            own = self._container(settings)
        else:
            raise UnsupportedSetting(f"cannot set {', '.join(changed)} on the server {self.mode}")
        with own:
            yield own

    def close(self) -> None:
        for broker in (self._shared, self._spare):
            if broker is not None:
                broker.__exit__()
        self._shared = self._spare = None

    @property
    def _usual(self) -> Mapping[str, object]:
        """The settings of a test that has no marker."""
        return {"profile": self.profile}

    def _process(self, settings: Mapping[str, object]) -> "KubeMQProcess":
        from ._process import KubeMQProcess

        return KubeMQProcess(os.environ[BINARY_VARIABLE], **settings)

    def _default_process(self) -> "KubeMQProcess":
        """A server takes seconds to start, so the next one starts while this one is in use."""
        process = self._spare or self._process(self._usual)
        self._spare = self._process(self._usual)
        self._spare._launch()
        return process

    def _container(self, settings: Mapping[str, object]) -> "Broker":
        from ._container import COMMUNITY_IMAGE, KubeMQContainer

        image = os.environ.get(IMAGE_VARIABLE, "").strip() or COMMUNITY_IMAGE
        return KubeMQContainer(image, env=None, **settings)

    def _shared_broker(self) -> "Broker":
        from ._broker import RunningKubeMQ

        if self._shared is None:
            if self.mode == "container":
                broker = self._container(self._usual)
            else:
                broker = RunningKubeMQ(self.mode, self.profile)
            broker.start()
            broker._is_shared = True
            self._shared = broker
        return self._shared
