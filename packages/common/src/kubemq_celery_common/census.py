"""Asking the server what all of its queue channels hold, which creates none."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from . import _wire
from ._link import link_to
from .client import Client

#: QueuesInfo trims these characters from both ends of each name, meaning to cut a prefix.
_TRIMMED = "_QUES."


class Holding(NamedTuple):
    """What a channel holds. Removed messages count in all but `waiting` until retention ends."""

    waiting: int = 0
    size: int = 0
    first_sequence: int = 0
    last_sequence: int = 0


class Census:
    def __init__(self, holdings: Mapping[str, Holding]) -> None:
        self._holdings = holdings

    def __len__(self) -> int:
        return len(self._holdings)

    def __getitem__(self, channel: str) -> Holding:
        """Of channels whose names differ only in trimmed characters, this is the fullest."""
        found = self._holdings.get(channel) or self._holdings.get(channel.strip(_TRIMMED))
        return found or Holding()


def take_census(client: Client) -> Census | None:
    """Return None if the server does not have the call. Its cost grows with the channels."""
    link = link_to(client.settings)
    if link.lacks_queues_info:
        return None
    try:
        reply = link.call(
            link.queues_info, _wire.QueuesInfoRequest(), client.settings.connection_timeout
        )
    except _wire.Unsupported:
        link.lacks_queues_info = True
        return None
    holdings: dict[str, Holding] = {}
    for queue in _Reply.FromString(reply.SerializeToString()).info.queues:
        # The server goes on counting as waiting the messages that retention has deleted.
        holding = Holding(min(queue.waiting, queue.messages), queue.size, queue.first, queue.last)
        holdings[queue.name] = max(holding, holdings.get(queue.name, holding))
    return Census(holdings)


def _reply_type() -> Any:
    """Build the reply to QueuesInfo with more of its fields than `Client.depths` reads."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="census.proto", syntax="proto3")
    reply, info, queue = (
        file.message_type.add(name=name).field for name in ("Reply", "Info", "Queue")
    )
    reply.add(name="info", number=2, type_name="Info")
    info.add(name="queues", number=5, type_name="Queue", label=kinds.LABEL_REPEATED)
    queue.add(name="name", number=1, type=kinds.TYPE_STRING)
    for name, number in {"messages": 2, "size": 3, "first": 4, "last": 5, "waiting": 8}.items():
        queue.add(name=name, number=number, type=kinds.TYPE_INT64)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))


_Reply = _reply_type()
