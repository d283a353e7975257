"""Listing channels, as KubeMQ's SDKs do it for the current server.

Only one node of a cluster answers, and a connection reaches any of them. So we dial until one does,
and keep that connection for the next time.
"""

import json
import secrets
import time
from typing import Any

from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc.kubemq_pb2_grpc import kubemqStub

from ._link import Link, dial

_CHANNEL = "kubemq.cluster.internal.requests"
#: Seconds for the first node to answer. Each later one gets a little longer.
_FIRST_PATIENCE, _MORE_PATIENCE = 0.2, 1.2
#: A server that has never answered is not asked again for this many seconds.
_GIVE_UP_FOR = 60.0


def list_channels(link: Link) -> dict[str, int] | None:
    """Return how many messages wait on each queue channel, or None if no node tells."""
    started = time.monotonic()
    patience = _FIRST_PATIENCE + 10 * link.round_trip
    while link.unlisted_until < time.monotonic() < started + link.settings.connection_timeout:
        stub = link.lister or kubemqStub(dial(link.settings))  # type: ignore[no-untyped-call]
        # The node that is known to answer may take its time.
        timeout = patience * (5 if link.lister else 1)
        reply = link.attempt(stub.SendRequest, _request(link, timeout * 2), timeout)
        link.lister = None if reply is None else stub
        if reply is None:
            patience *= _MORE_PATIENCE
        elif reply.Error:  # Its snapshot of the cluster is not ready.
            time.sleep(_FIRST_PATIENCE / 2)
        else:
            return _depths_in(reply.Body)
    if not link.lister and link.unlisted_until < started:
        link.unlisted_until = time.monotonic() + _GIVE_UP_FOR
    return None


def _request(link: Link, timeout: float) -> Any:
    return pb.Request(
        RequestID=secrets.token_hex(8),
        RequestTypeData=pb.Request.Query,
        ClientID=link.queues_id,
        Channel=_CHANNEL,
        Metadata="list-channels",
        Timeout=int(timeout * 1000),
        Tags={"channel_type": "queues", "client_id": link.queues_id},
    )


def _depths_in(body: bytes) -> dict[str, int] | None:
    try:
        listed = json.loads(body) or []
        return {str(each["name"]): int(each["outgoing"].get("waiting", 0)) for each in listed}
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
