"""Where the shared layout keeps bodies that are too large for the channels that everyone reads.

A page is a channel that only one process writes to. So that process knows how full it is, and
can keep it small enough for one peek.
"""

import os
import secrets
import threading
from dataclasses import replace
from functools import partial

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from ._entries import SHARED_FORMAT, check_format
from ._settings import BackendSettings
from ._survey import Survey, Surveyor, Unsettled

#: The largest body that stays on a shared channel. A peek at 1,024 of them fits in one reply.
INLINE_BYTES = 32 * 2**10
#: A reader takes in a whole page, and the server keeps three files open for each.
_PAGE_BYTES = 8 * 2**20


class _OpenPage:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the two fields below
        self._name, self._room = "", 0

    def reserve(self, size: int) -> str:
        """Return the name of a page that has room."""
        if size > _PAGE_BYTES:
            return secrets.token_hex(8)
        with self._lock:
            if size > self._room:
                self._name, self._room = secrets.token_hex(8), _PAGE_BYTES
            self._room -= size
            return self._name


class Pages:
    def __init__(self, client: Client, settings: BackendSettings, surveyor: Surveyor) -> None:
        self._client, self._settings, self._surveyor = client, settings, surveyor
        self._open_by_pid: dict[int, _OpenPage] = {}

    def put(self, body: bytes) -> str:
        """Store a body, and return its address."""
        page = self._open_by_pid.setdefault(os.getpid(), _OpenPage()).reserve(len(body))
        name, channel = secrets.token_hex(8), self._settings.shared_channel("page", page)
        self._client.send(Message(channel, body, {"format": str(SHARED_FORMAT)}, "body", name))
        return f"{page}/{name}"

    def get(self, address: str, survey: Survey) -> bytes:
        """Return a body, or an empty one if the server's retention is over."""
        return self._surveyor.settle(survey, partial(self._get, address))

    def _get(self, address: str, survey: Survey) -> bytes:
        page, _, name = address.partition("/")
        channel = self._settings.shared_channel("page", page)
        # Nothing is removed from a page, so a slow answer only means a large one.
        found = self._surveyor.view(channel, replace(survey, patience=1), _by_name)
        if message := found.get(name):
            check_format(message)
            return message.body
        if not survey.unsettled_for:
            raise Unsettled(f"{channel!r} was written after it was surveyed")
        return b""


def _by_name(messages: list[Message]) -> dict[str, Message]:
    return {each.id: each for each in reversed(messages)}
