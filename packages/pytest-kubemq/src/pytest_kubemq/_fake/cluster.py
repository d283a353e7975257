"""The nodes of the "current" profile, for the fake and for the proxy in front of a real server.

This follows what KubeMQ's SDKs and charts say of the commercial server. None was compared.
"""

import threading

from kubemq.grpc import kubemq_pb2 as pb

from . import errors

MANAGEMENT_CHANNEL = "kubemq.cluster.internal.requests"
LIST_CHANNELS = "list-channels"

_NODES = 3
_MASTER = 0
_SECONDS_BETWEEN_STARTS = 60


class Cluster:
    """Three nodes behind a load balancer, which gives each new TCP connection the next node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nodes: dict[str, int] = {}
        self.listings_to_refuse = 0

    def node_of(self, peer: str) -> int:
        """The node of a connection, which gRPC names by the client's address and port."""
        with self._lock:
            return self._nodes.setdefault(peer, len(self._nodes) % _NODES)

    def sign(self, reply: pb.PingResult, peer: str) -> None:
        """Give a Ping reply the host and the start time of the node that answers."""
        node = self.node_of(peer)
        reply.Host += f"-{node}"
        reply.ServerStartTime -= node * _SECONDS_BETWEEN_STARTS
        reply.ServerUpTimeSeconds += node * _SECONDS_BETWEEN_STARTS

    def localize(self, request: pb.Subscribe, peer: str) -> None:
        """Change an Events Store client's ID so that it clashes only with IDs on its own node."""
        if request.SubscribeTypeData == pb.Subscribe.EventsStore and request.ClientID:
            request.ClientID += f"-node-{self.node_of(peer)}"

    def answers(self, request: pb.Request, peer: str) -> bool:
        """Only the master lists channels. On another node, the request times out."""
        return request.Metadata != LIST_CHANNELS or self.node_of(peer) == _MASTER

    def refusal(self, request: pb.Request) -> pb.Response | None:
        """The "not ready" reply, if this is a listing and a test has asked for one."""
        with self._lock:
            if request.Metadata != LIST_CHANNELS or not self.listings_to_refuse:
                return None
            self.listings_to_refuse -= 1
        return pb.Response(RequestID=request.RequestID, Error=errors.LISTING_NOT_READY)
