"""The right to read a shared channel, which one client has at a time.

Gets that overlap make the server reorder messages, hold some back for 100 ms and, now and then,
lose one. So a channel has one token, on a channel of its own. The server hands it to those who ask
in order of arrival, and each passes it on when its transaction is closed.

A token is lost with a process that dies holding it. Whoever is first in line then makes a new one,
and the old one is dropped if it turns up again. Two tokens only slow a queue for a moment.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.unary import Pending

from .._model.channels import turn_channel

#: A holder that is waiting for something passes the token on after this many seconds.
LONGEST_TURN = 1
#: A token that has not come for this long is taken for lost.
_LOST_AFTER = 2

_TOKEN = "kombu-turn/1"
#: Sent by each newcomer, in case the channel is new. It counts only as the channel's first message.
_FIRST = "kombu-first-turn/1"


@dataclass
class Token:
    #: When it was made, by the server's clock.
    born: float = 0.0
    #: How many messages are known to be waiting, and the size of the largest that was last seen.
    waiting: int = 0
    size: int = 0


class Turn:
    """Used by one thread. Each start of the server has new tokens, which no crash has stranded."""

    def __init__(self, client: Client, channel: str, server_started: int) -> None:
        self._client = client
        self._channel = turn_channel(channel, server_started)
        self._newest: float | None = None

    def ask(self, on_done: Callable[[], None] = lambda: None) -> Pending:
        """Join the line. Give the call to `collect` when it is done."""
        if self._newest is None:
            self._send(Token(), _FIRST)
            self._newest = 0.0
        return self._client.line_up(self._channel, _LOST_AFTER, on_done)

    def collect(self, call: Pending) -> Token | None:
        """Return the token, or None if the caller must ask again."""
        if (message := call.result()) is None:
            self._newest = 0.0
            self._send(Token(), _TOKEN)
            return None
        token = _read(message)
        if token is None or token.born < (self._newest or 0.0):
            return None
        self._newest = token.born
        return token

    def pass_on(self, token: Token) -> None:
        self._send(token, _TOKEN)

    @contextlib.contextmanager
    def held(self) -> Iterator[Token]:
        """Wait for the token. The next holder is told nothing of what is waiting."""
        while not (token := self.collect(self.ask())):
            pass
        try:
            yield token
        finally:
            self.pass_on(Token(token.born))

    def _send(self, token: Token, kind: str) -> None:
        body = json.dumps([token.born, token.waiting, token.size]).encode()
        self._client.send(Message(self._channel, body, metadata=kind))


def _read(message: Message) -> Token | None:
    if message.metadata != _TOKEN and (message.metadata, message.sequence) != (_FIRST, 1):
        return None
    try:
        born, waiting, size = json.loads(message.body)
        return Token(float(born) or message.timestamp, max(int(waiting), 0), int(size))
    except (ArithmeticError, RecursionError, TypeError, ValueError):
        return None
