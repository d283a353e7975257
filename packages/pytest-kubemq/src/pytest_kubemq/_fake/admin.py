"""Listing and managing channels: QueuesInfo, and the commercial server's management requests."""

import functools
import json
from typing import Any

from kubemq.grpc import kubemq_pb2 as pb

from .._wire import QueuesInfoResponse
from . import names
from .clock import SECOND
from .cluster import LIST_CHANNELS
from .errors import Refusal
from .events import Events, Log
from .queues import Queues

_MILLISECOND = SECOND // 1000


def queues_info(queues: Queues, request: Any) -> Any:
    reply = QueuesInfoResponse(RefRequestID=request.RequestID)
    wanted, total = request.QueueName.split(";"), reply.Info
    total.SetInParent()
    for name, queue in queues.channels.items():
        # The server means to cut off its prefix, but trims those characters from both ends.
        shown = name.strip(names.QUEUE_FOLDER)
        aged_out = queue.last_sequence and not queue.log
        if aged_out or (request.QueueName and shown not in wanted):
            continue
        info = total.Queues.add(
            Name=shown,
            Messages=len(queue.log),
            Bytes=queue.size,
            FirstSequence=queue.log[0].sequence if queue.log else 0,
            LastSequence=queue.last_sequence,
            Sent=len(queue.log) or 1,
            Delivered=queue.offered,
            Waiting=len(queue.messages) + queue.skipped,
            Subscribers=len(queue.readers) or int(queue.was_read),
        )
        total.TotalQueue += 1
        total.Sent += info.Sent
        total.Delivered += info.Delivered
        total.Waiting += info.Waiting
    return reply


def listed(kind: str, name: str, active: object, time: int = 0, **counts: int) -> dict[str, Any]:
    """One channel in the reply to a listing."""
    stats = {"messages": 0, "volume": 0, **counts}
    return {
        "name": name,
        "type": kind,
        "lastActivity": time // _MILLISECOND,
        "isActive": bool(active),
        "incoming": stats,
        "outgoing": stats,
    }


class Management:
    """Follows the requests and replies in KubeMQ's SDKs. No commercial server was compared."""

    def __init__(self, queues: Queues, events: Events) -> None:
        self._queues = queues
        self._events = events
        self._created_topics: set[str] = set()

    def handle(self, request: pb.Request) -> pb.Response:
        reply = pb.Response(RequestID=request.RequestID, Timestamp=self._queues.clock.now())
        kind, name = request.Tags.get("channel_type", ""), request.Tags.get("channel", "")
        try:
            if kind not in ("queues", "events", "events_store"):
                raise Refusal(f"invalid channel type {kind!r}")
            if request.Metadata == LIST_CHANNELS:
                search = request.Tags.get("channel_search", "")
                found = [entry for entry in self._list(kind) if search in entry["name"]]
                reply.Body = json.dumps(found).encode()
            elif request.Metadata == "create-channel":
                self._create(kind, name)
            elif request.Metadata == "delete-channel":
                self._delete(kind, name)
            else:
                raise Refusal(f"invalid request {request.Metadata!r}")
            reply.Executed = True
        except Refusal as refusal:
            reply.Error = str(refusal)
        return reply

    def _create(self, kind: str, name: str) -> None:
        if kind == "queues":
            names.check_queue(name)
            self._queues.open(name)
            return
        names.check_topic(name)
        if kind == "events":
            self._created_topics.add(name)
        else:
            self._events.logs.setdefault(name, Log())

    def _delete(self, kind: str, name: str) -> None:
        if kind == "queues":
            self._queues.channels.pop(name, None)
        elif kind == "events":
            self._created_topics.discard(name)
        else:
            self._events.logs.pop(name, None)

    def _list(self, kind: str) -> list[dict[str, Any]]:
        entry = functools.partial(listed, kind)
        if kind == "events":
            topics = self._events.topics
            return [
                entry(name, name in topics) for name in sorted({*topics, *self._created_topics})
            ]
        if kind == "events_store":
            return [
                entry(
                    name,
                    any(group.members for group in log.groups.values()),
                    log.events[-1].Timestamp if log.events else 0,
                    messages=len(log.events),
                    volume=sum(event.ByteSize() for event in log.events),
                )
                for name, log in sorted(self._events.logs.items())
            ]
        delayed = [message.Channel for message in self._queues.delays.messages()]
        return [
            entry(
                name,
                queue.readers,
                queue.last_active,
                messages=len(queue.log),
                volume=queue.size,
                waiting=len(queue.messages),
                expired=sum(map(self._queues.is_expired, queue.messages.values())),
                delayed=delayed.count(name),
            )
            for name, queue in sorted(self._queues.channels.items())
        ]
