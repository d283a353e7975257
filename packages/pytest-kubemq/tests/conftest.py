"""A raw gRPC client for these tests, and certificates. Nothing here knows which broker answers."""

import contextlib
import datetime
import ipaddress
import queue
import time
import types
import uuid

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc.kubemq_pb2_grpc import kubemqStub

from pytest_kubemq._wire import QueuesInfoRequest, QueuesInfoResponse

PATIENCE = 30
OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
]


class Stream:
    """A QueuesDownstream stream."""

    def __init__(self, stub):
        self.requests = queue.SimpleQueue()
        self.call = stub.QueuesDownstream(iter(self.requests.get, None), timeout=4 * PATIENCE)

    def write(self, kind, transaction="", **fields):
        fields = {"ClientID": "tests", "RequestID": "request", **fields}
        reference = getattr(transaction, "TransactionId", transaction)
        self.requests.put(
            pb.QueuesDownstreamRequest(RequestTypeData=kind, RefTransactionId=reference, **fields)
        )

    def read(self):
        return next(self.call)

    def ask(self, kind, transaction="", **fields):
        self.write(kind, transaction, **fields)
        return self.read()

    def start_get(self, channel, items=1, wait=PATIENCE, **fields):
        self.write(pb.Get, Channel=channel, MaxItems=items, WaitTimeout=int(wait * 1000), **fields)

    def get(self, channel, items=1, wait=PATIENCE, **fields):
        self.start_get(channel, items, wait, **fields)
        return self.read()

    def settle(self, kind, transaction, **fields):
        """Settle, and make sure that the server has done so without a reply."""
        self.write(kind, transaction, **fields)
        assert self.ask(pb.ActiveOffsets, "none", RequestID="barrier").RefRequestId == "barrier"

    def cancel(self):
        self.call.cancel()
        self.requests.put(None)


class Wire:
    def __init__(self, broker, credentials=None):
        self.broker = broker
        if credentials:
            self.channel = grpc.secure_channel(broker.address, credentials, OPTIONS)
        else:
            self.channel = grpc.insecure_channel(broker.address, OPTIONS)
        self.stub = kubemqStub(self.channel)
        self._streams = []

    def close(self):
        for stream in self._streams:
            stream.cancel()
        self.channel.close()

    def list_queues(self):
        request = pb.Request(
            RequestTypeData=pb.Request.Query,
            ClientID="tests",
            Channel="kubemq.cluster.internal.requests",
            Metadata="list-channels",
            Tags={"channel_type": "queues"},
            Timeout=200,
        )
        return self.stub.SendRequest(request, timeout=30)

    @staticmethod
    def message(channel, body=b"body", *, policy=None, **fields):
        fields = {"ClientID": "tests", "Policy": policy, **fields}
        return pb.QueueMessage(Channel=channel, Body=body, **fields)

    @staticmethod
    def bodies(reply):
        assert reply.Error == ""
        return [message.Body for message in reply.Messages]

    def try_send(self, channel, body=b"body", **fields):
        return self.stub.SendQueueMessage(self.message(channel, body, **fields), timeout=PATIENCE)

    def send(self, channel, *bodies, **fields):
        for body in bodies or [b"body"]:
            result = self.try_send(channel, body, **fields)
            assert (result.IsError, result.Error) == (False, "")
        return result

    def batch(self, messages):
        request = pb.QueueMessagesBatchRequest(BatchID="batch", Messages=messages)
        return self.stub.SendQueueMessagesBatch(request, timeout=PATIENCE)

    def stream(self):
        self._streams.append(Stream(self.stub))
        return self._streams[-1]

    def take(self, channel, items=1, wait=PATIENCE):
        return self.stream().get(channel, items, wait, AutoAck=True)

    def start_receive(self, channel, items=1, wait=PATIENCE, peek=False, timeout=2 * PATIENCE):
        request = pb.ReceiveQueueMessagesRequest(
            ClientID="tests",
            Channel=channel,
            MaxNumberOfMessages=items,
            WaitTimeSeconds=wait,
            IsPeak=peek,
        )
        return self.stub.ReceiveQueueMessages.future(request, timeout=timeout)

    def receive(self, channel, items=1, wait=PATIENCE):
        return self.start_receive(channel, items, wait).result()

    def peek(self, channel, items=1, wait=PATIENCE):
        return self.start_receive(channel, items, wait, peek=True).result()

    def start_purge(self, channel, wait=1):
        request = pb.AckAllQueueMessagesRequest(
            ClientID="tests", Channel=channel, WaitTimeSeconds=wait
        )
        return self.stub.AckAllQueueMessages.future(request, timeout=PATIENCE)

    def info(self, names):
        call = self.channel.unary_unary(
            "/kubemq.kubemq/QueuesInfo",
            QueuesInfoRequest.SerializeToString,
            QueuesInfoResponse.FromString,
        )
        return call(QueuesInfoRequest(QueueName=names), timeout=PATIENCE).Info

    def await_info(self, channel, **expected):
        def reached():
            found = self.info(channel).Queues
            return found and all(getattr(found[0], key) == expected[key] for key in expected)

        self.broker.wait_for(reached, PATIENCE)

    def await_time(self, nanoseconds):
        self.broker.wait_for(lambda: time.time_ns() > nanoseconds, PATIENCE)

    def publish(self, channel, body=b"body", **fields):
        event = pb.Event(Channel=channel, Body=body, **{"ClientID": "tests", **fields})
        return self.stub.SendEvent(event, timeout=PATIENCE)

    def subscribe(self, channel, start=None, value=0, timeout=2 * PATIENCE, **fields):
        fields = {
            "ClientID": uuid.uuid4().hex,
            "SubscribeTypeData": pb.Subscribe.Events if start is None else pb.Subscribe.EventsStore,
            **fields,
        }
        request = pb.Subscribe(
            Channel=channel, EventsStoreTypeData=start, EventsStoreTypeValue=value, **fields
        )
        return self.stub.SubscribeToEvents(request, timeout=timeout)


@pytest.fixture
def connect():
    """Makes a `Wire` to a broker, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(Wire(*args)))


@pytest.fixture
def wire(kubemq_broker, connect):
    return connect(kubemq_broker)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The paths of an authority, and of a server and a client certificate that it signed."""
    folder = tmp_path_factory.mktemp("certificates")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server", "client")}
    paths = {}
    for name, key in keys.items():
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={cn}") for cn in (name, "ca"))
        loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        certificate = (
            x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
            )
            .add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
            .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
            .sign(keys["ca"], hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        paths[name], paths[f"{name}_key"] = folder / f"{name}.pem", folder / f"{name}.key"
        paths[name].write_bytes(certificate.public_bytes(pem))
        paths[f"{name}_key"].write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
    return types.SimpleNamespace(**paths)
