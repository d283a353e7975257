"""Broker settings: their defaults, their checks, and how a real server is told of them."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 50000
COMMUNITY = "community"
CURRENT = "current"

_T = TypeVar("_T")
_INT32_MAX = 2**31 - 1
# Where the defaults of a profile differ from those of `Settings`.
_PROFILE_DEFAULTS: dict[str, dict[str, object]] = {
    COMMUNITY: {},
    CURRENT: {"max_message_bytes": 4 * 2**20, "max_number_of_messages": 100},
}
_TRUTH = {
    **dict.fromkeys(["1", "on", "true", "yes"], True),
    **dict.fromkeys(["0", "off", "false", "no"], False),
}


class UnsupportedSetting(ValueError):
    """The setting is valid, but this kind of broker cannot provide it."""


def seconds(value: object) -> float:
    """Read a span of time that may be zero."""
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError("a number of seconds, 0 or more")
    return number


def _positive_seconds(value: object) -> float:
    if (number := seconds(value)) == 0:
        raise ValueError("more than 0 seconds")
    return number


def whole_number(low: int, high: int = _INT32_MAX) -> Callable[[object], int]:
    def read(value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return read


def flag(value: object) -> bool:
    if (text := str(value).strip().lower()) not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[text]


def text(value: object) -> str:
    if not (stripped := str(value).strip()):
        raise ValueError("some text")
    return stripped


def profile_name(value: object) -> str:
    if (name := str(value).strip().lower()) not in _PROFILE_DEFAULTS:
        raise ValueError(" or ".join(_PROFILE_DEFAULTS))
    return name


def _file(value: object) -> str:
    path = Path(str(value).strip()).expanduser()
    if not path.is_file():
        raise ValueError("an existing file")
    return str(path.resolve())


def checked(name: str, value: object, read: Callable[[object], _T]) -> _T:
    """Apply one of the readers above, and name the culprit if it objects."""
    try:
        return read(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}, not {value!r}") from None


def _setting(default: object, read: Callable[[object], object], *variables: str) -> Any:
    return dataclasses.field(default=default, metadata={"read": read, "variables": variables})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are the community server's. One with no variable exists only on the fake."""

    profile: str = _setting(COMMUNITY, profile_name)
    max_delay_seconds: int = _setting(43200, whole_number(1), "QUEUE_MAX_DELAY_SECONDS")
    max_expiration_seconds: int = _setting(43200, whole_number(1), "QUEUE_MAX_EXPIRATION_SECONDS")
    max_receive_count: int = _setting(1024, whole_number(1), "QUEUE_MAX_RECEIVE_COUNT")
    max_number_of_messages: int = _setting(1024, whole_number(1), "QUEUE_MAX_NUMBER_OF_MESSAGES")
    max_wait_seconds: int = _setting(3600, whole_number(1), "QUEUE_MAX_WAIT_TIMEOUT_SECONDS")
    max_message_bytes: int = _setting(
        100 * 2**20,
        whole_number(1),
        "GRPC_BODY_LIMIT",  # The community image reads this one, and the current image the next.
        "CONNECTORS_GRPC_BODY_LIMIT",
    )
    max_delayed_messages: int = _setting(1024, whole_number(1))
    retention_seconds: float = _setting(86400, _positive_seconds, "STORE_MAX_RETENTION")
    max_inactive_seconds: float = _setting(86400, _positive_seconds, "STORE_MAX_PURGE_INACTIVE")
    max_messages: int = _setting(0, whole_number(0), "STORE_MAX_MESSAGES")
    max_queue_bytes: int = _setting(0, whole_number(0, 2**63 - 1), "STORE_MAX_QUEUE_SIZE")
    max_queues: int = _setting(0, whole_number(0), "STORE_MAX_QUEUES")
    max_subscribers: int = _setting(0, whole_number(0), "STORE_MAX_SUBSCRIBERS")
    tls_cert_file: str | None = _setting(None, _file, "SECURITY_CERT_FILENAME")
    tls_key_file: str | None = _setting(None, _file, "SECURITY_KEY_FILENAME")
    tls_ca_file: str | None = _setting(None, _file)
    mutual_tls: bool = _setting(False, flag)
    token: str | None = _setting(None, text)
    channel_management: bool = _setting(False, flag)
    transaction_timeout: float | None = _setting(None, _positive_seconds)
    dead_take_seconds: float = _setting(120, _positive_seconds)

    @classmethod
    def read(cls, given: Mapping[str, object]) -> "Settings":
        """Check settings as a person typed them. None stands for the profile's default."""
        readers = {field.name: field.metadata["read"] for field in dataclasses.fields(cls)}
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in readers:
                close = difflib.get_close_matches(name.lower(), readers)
                close += [other for other in readers if name.lower() in other]
                hint = " or ".join(dict.fromkeys(close or readers))
                raise ValueError(f"unknown KubeMQ setting {name!r}; try {hint}")
            if value is not None:
                values[name] = checked(name, value, readers[name])
        return cls(**{**_PROFILE_DEFAULTS[values.get("profile", COMMUNITY)], **values})

    def __post_init__(self) -> None:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("tls_cert_file and tls_key_file must be given together")
        if self.tls_ca_file and not self.tls_cert_file:
            raise ValueError("tls_ca_file needs tls_cert_file and tls_key_file")
        if self.mutual_tls and not self.tls_ca_file:
            raise ValueError("mutual_tls needs tls_ca_file, to check client certificates against")

    def changed(self) -> list[str]:
        """The names of the settings that differ from their defaults."""
        return [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]

    def server_environment(self) -> dict[str, str]:
        """The variables that give a real server these settings."""
        variables = {field.name: field.metadata["variables"] for field in dataclasses.fields(self)}
        environment = {}
        for name in self.changed():
            value = getattr(self, name)
            if name == "tls_ca_file":  # Without mutual_tls, only clients read it.
                continue
            if name == "profile":  # Its limits are settings of their own.
                continue
            if not variables[name]:
                raise UnsupportedSetting(f"only the fake broker has the setting {name}")
            if name in ("retention_seconds", "max_inactive_seconds"):
                if value % 60:
                    raise UnsupportedSetting(f"a real server needs {name} in whole minutes")
                value = int(value // 60)
            environment.update(dict.fromkeys(variables[name], str(value)))
        return environment
