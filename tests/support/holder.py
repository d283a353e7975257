"""Another kind of client, which holds messages in a Get as KubeMQ's own SDK does."""

import contextlib
import queue

import grpc
from kubemq.grpc import kubemq_pb2 as pb
from kubemq.grpc.kubemq_pb2_grpc import kubemqStub


@contextlib.contextmanager
def holding(address, channel, count=1):
    requests = queue.SimpleQueue()
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as connection:
        replies = kubemqStub(connection).QueuesDownstream(iter(requests.get, None))
        get = {"RequestTypeData": pb.Get, "MaxItems": count, "WaitTimeout": 10_000}
        requests.put(pb.QueuesDownstreamRequest(ClientID="other", Channel=channel, **get))
        try:
            assert len(next(replies).Messages) == count
            yield
        finally:
            requests.put(None)
