"""The QueuesInfo call, which the server has and the SDK's generated stubs lack."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "kubemq.kubemq"
#: The name on the messages by which a test learns that its worker has caught up with a queue.
PROBE_TASK = "pytest_kubemq.probe"
#: The channels on which the Celery transport keeps its books. A report leaves them out.
BOOKKEEPING = re.compile(r"(ns\.[^.]+\.)?kombu\.(journal|probe|registry|replies)\b")
#: The metadata of the empty messages with which the transport and the backend fill up a peek.
PAD = "kombu-filler/1"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "int32": _Field.TYPE_INT32, "int64": _Field.TYPE_INT64}

# Fields are numbered from 1, in this order.
_MESSAGES = {
    "QueuesInfoRequest": {"RequestID": "string", "QueueName": "string"},
    "QueuesInfoResponse": {"RefRequestID": "string", "Info": "QueuesInfo"},
    "QueuesInfo": {
        "TotalQueue": "int32",
        "Sent": "int64",
        "Delivered": "int64",
        "Waiting": "int64",
        "Queues": "repeated QueueInfo",
    },
    "QueueInfo": {
        "Name": "string",
        "Messages": "int64",
        "Bytes": "int64",
        "FirstSequence": "int64",
        "LastSequence": "int64",
        "Sent": "int64",
        "Delivered": "int64",
        "Waiting": "int64",
        "Subscribers": "int64",
    },
}


def _build() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="queues_info.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), start=1):
            repeated, _, kind = kind.rpartition(" ")
            message.field.add(
                name=field_name,
                number=number,
                label=_Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build()
QueuesInfoRequest: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("QueuesInfoRequest")
)
QueuesInfoResponse: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("QueuesInfoResponse")
)
