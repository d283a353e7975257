"""What a Celery worker does once on a new server, and would so do in every test.

The fake spares it that only for `kubemq_celery_worker`. Each shortcut leaves the worker as it
would have been a moment later.
"""

from kubemq.grpc import kubemq_pb2 as pb

from .queues import Queues


def leave_checkpoint(queues: Queues, namespace: str) -> None:
    """The first worker waits 0.1 s for a checkpoint, unless it finds a blank one."""
    channel = (f"ns.{namespace}." if namespace else "") + "kombu.registry.checkpoint"
    if channel not in queues.channels:
        queues.send(pb.QueueMessage(ClientID="pytest-kubemq", Channel=channel, Metadata="blank"))


def is_filler(queues: Queues, message: pb.QueueMessage) -> bool:
    """A worker sends each new channel an empty message, which it then reads and discards."""
    return message.Metadata == "kombu-filler/1" and message.Channel not in queues.channels


def is_management_probe(request: pb.Request) -> bool:
    """A worker that is stopping waits to see whether this is answered."""
    return bool(request.Tags.get("channel_search") == "kombu.probe")
