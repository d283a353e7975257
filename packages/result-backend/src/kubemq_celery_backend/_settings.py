"""The backend's options, and the names of its channels.

The names decide where stored results are found, so they must never change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kubemq_celery_common import ConfigurationError, values
from kubemq_celery_common.names import channel_name
from kubemq_celery_common.settings import Settings, option

#: Room in a request for the channel's name and the tags.
_ENVELOPE = 1024

AUTO, PER_TASK, SHARED = "auto", "per-task", "shared"


def _layout(value: object) -> str:
    layout = "-".join(str(value).lower().replace("_", " ").split())
    if layout not in (AUTO, PER_TASK, SHARED):
        raise ValueError(f"{AUTO!r}, {PER_TASK!r} or {SHARED!r}")
    return layout


@dataclass(frozen=True, kw_only=True)
class BackendSettings(Settings):
    result_channel_prefix: str = option("celery-result-", values.text)
    #: Which of the states that this process stores also get a channel of their own.
    result_layout: str = option(AUTO, _layout)
    #: How long a process that waits or polls trusts notices alone before it reads again.
    peek_timeout: float = option(1.0, values.positive_seconds)
    max_result_size: int = option(48 * 2**20, values.positive_count)

    FOREIGN: ClassVar[frozenset[str]] = frozenset({"retry_policy"})
    OBSOLETE: ClassVar[dict[str, str]] = {
        **Settings.OBSOLETE,
        "result_chord_ordered": "a chord's results are always in order",
    }

    @classmethod
    def of_app(cls, url: str, conf: Any) -> "BackendSettings":
        if "://" in url.partition(";")[2]:
            raise ConfigurationError("The KubeMQ result backend takes one URL, not a failover list")
        # Another kind of broker may use TLS while KubeMQ does not.
        broker = kubemq_broker(conf)
        shares_tls = url.partition("://")[0].lower().endswith("tls") or broker
        options = conf.result_backend_transport_options or {}
        if broker and not _namespace(url, options):
            options = {**options, "namespace": _namespace(broker, conf.broker_transport_options)}
        return cls.read(url, options, conf.broker_use_ssl if shares_tls else None)

    @property
    def size_limit(self) -> int:
        return min(self.max_result_size, self.max_send_size - _ENVELOPE)

    @property
    def notice_channel(self) -> str:
        return channel_name(f"{self.result_channel_prefix}notices")

    def task_key(self, task_id: object) -> str:
        """Return a task's key in the log, which is also the name of its own channel."""
        return channel_name(self._stem(task_id))

    def group_key(self, group_id: object, role: str = "group") -> str:
        # No stem has a colon after the prefix, so no task ID can name one of these.
        return channel_name(f"{self._stem(group_id)}:{role}")

    def chord_key(self, group_id: object) -> str:
        return self.group_key(group_id, "chord-log")

    def store_channel(self, *role: object) -> str:
        # No stem ends with the prefix, so no ID can name one of these either.
        return channel_name(":".join([self.result_channel_prefix, "log", *map(str, role)]))

    def _stem(self, identifier: object) -> str:
        text = identifier.decode() if isinstance(identifier, bytes) else identifier
        if text is None or text == "":
            raise ValueError(f"A task or group ID must not be empty, but is {identifier!r}")
        return self.result_channel_prefix + channel_name(str(text))


def kubemq_broker(conf: Any) -> str:
    """Return the URL of the app's first broker, if that is a KubeMQ."""
    urls = conf.broker_write_url
    first = str(urls[0] if isinstance(urls, list | tuple) and urls else urls).partition(";")[0]
    if "://" not in first:  # It may be given as broker_transport and a host.
        return "kubemq://" if _is_kubemq(conf.broker_transport) else ""
    return first if _is_kubemq(first) else ""


def _is_kubemq(name: object) -> bool:
    return str(name).strip().lower().startswith("kubemq")


def _namespace(url: str, options: Mapping[str, Any] | None) -> str:
    """The other options are left unread, as they may be the transport's."""
    given = {k: v for k, v in (options or {}).items() if str(k).strip().lower() == "namespace"}
    return Settings.read(url, given).namespace
