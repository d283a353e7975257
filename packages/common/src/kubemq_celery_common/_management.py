"""Listing and deleting channels, as KubeMQ's SDKs do it for the commercial server.

To the community server these are queries that nobody answers, so only silence says "no".
"""

import contextlib
import json
import secrets
from typing import Any

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from ._link import Link
from .errors import ConnectionFailed
from .signals import uninterrupted

_CHANNEL = "kubemq.cluster.internal.requests"
#: How long a server has to show that it answers, and how long a deletion waits to see that.
_SILENCE, _GLANCE = 2.0, 0.05


class Management:
    def __init__(self, link: Link) -> None:
        self._link = link

    def delete(self, channel: str) -> bool:
        if not self.is_offered(0 if self._link.management_probe else _GLANCE):
            return False
        name = self._link.settings.on_server(channel)
        return bool(self._ask("delete-channel", channel=name).Executed)

    def list(self) -> dict[str, int] | None:
        if not self.is_offered(_SILENCE):
            return None
        reply = self._ask("list-channels")
        try:
            listed = json.loads(reply.Body) or []
            return {str(each["name"]): int(each["outgoing"].get("waiting", 0)) for each in listed}
        except (AttributeError, LookupError, TypeError, ValueError):
            cause = reply.Error or "its answer cannot be read"
            raise ConnectionFailed(f"KubeMQ could not list its channels: {cause}") from None

    @uninterrupted()
    def is_offered(self, patience: float) -> bool:
        link = self._link
        if link.management_probe is None:
            probe = self._request("list-channels", _SILENCE, channel_search="kombu.probe")
            link.management_probe = link.stub.SendRequest.future(probe, _SILENCE, link.metadata)
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            return link.management_probe.exception(patience) is None
        return False

    def _ask(self, action: str, **tags: str) -> Any:
        timeout = self._link.settings.connection_timeout
        request = self._request(action, timeout, **tags)
        return self._link.call(self._link.stub.SendRequest, request, timeout)

    def _request(self, action: str, timeout: float, **tags: str) -> Any:
        return pb.Request(
            RequestID=secrets.token_hex(8),
            RequestTypeData=pb.Request.Query,
            ClientID=self._link.queues_id,
            Channel=_CHANNEL,
            Metadata=action,
            Timeout=int(timeout * 1000),
            Tags={"channel_type": "queues", "client_id": self._link.queues_id, **tags},
        )
