"""Freeing messages that a server crash has stranded, on the running server.

A crashed server restores the reads that were open, as members of clients that no longer exist.
No call lists those clients, but its store does, and connecting under one's ID makes it drop them.
"""

import contextlib
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kubemq_celery_common import ConfigurationError, Refused
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

_FILE = "clients.dat"
#: The file is a version, then records: the kind and size in one word, a checksum, and a protobuf.
_VERSION, _RECORD = struct.Struct("<I"), struct.Struct("<II")
_ADDED = 1
#: What the ID of each client that reads queues has in it.
_READER = "-queue-pool_client-"
#: An ID ends in a counter of this length. The rest is the same for one run of the server.
_COUNTER = 10
#: The server waits half a second for each dead client to answer.
_AT_ONCE = 64


def client_files(store: Path) -> list[Path]:
    """Return the client list of a host's folder, or those of all hosts in a store."""
    if not store.is_dir():
        raise ConfigurationError(f"{str(store)!r} is not a folder")
    if not (found := [*store.glob(_FILE)] or sorted(store.glob(f"*/{_FILE}"))):
        raise ConfigurationError(
            f"{str(store)!r} is not a KubeMQ store: neither it nor a folder in it has a {_FILE}"
        )
    return found


def repair(client: Client, store: Path) -> int:
    """Evict the readers of earlier runs of the server, and return how many there were."""
    files = client_files(store)
    own = store / client.ping().host / _FILE
    # For a send, even a refused one, the server lists a reader by which we know its store.
    with contextlib.suppress(Refused):
        client.send(Message("kombu.probe", b"probe", expiration=1))
    runs: dict[str, list[str]] = {}
    for path in [own] if own in files else files:
        for name in filter(lambda name: _READER in name, _listed(path)):
            runs.setdefault(name[:-_COUNTER], []).append(name)
    with ThreadPoolExecutor(_AT_ONCE, "kubemq-repair") as pool:
        # A live client that is too busy to answer would be evicted, so ask only one of each run.
        gone = list(pool.map(client.evict, [names[-1] for names in runs.values()]))
        if all(gone):
            raise ConfigurationError(
                f"{str(store)!r} is not the store of the server at {client.settings.address}: "
                "none of the clients that it lists is connected"
            )
        dead = [names for names, is_gone in zip(runs.values(), gone, strict=True) if is_gone]
        rest = [name for names in dead for name in names[:-1]]
        return len(dead) + sum(pool.map(client.evict, rest))


def _listed(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {str(path)!r}: {error.strerror}") from None
    if data[: _VERSION.size] != _VERSION.pack(1):
        raise ConfigurationError(f"{str(path)!r} is not a client list of a known version")
    names: dict[str, None] = {}
    for kind, name in _records(data):
        names.pop(name, None)
        if kind == _ADDED:
            names[name] = None
    return list(names)


def _records(data: bytes) -> Iterator[tuple[int, str]]:
    """Yield each record's kind and first field. The last may be half written, and is left out."""
    at = _VERSION.size
    while at + _RECORD.size <= len(data):
        kind, size = divmod(_RECORD.unpack_from(data, at)[0], 2**24)
        at += _RECORD.size + size
        if at <= len(data) and size > 2:
            body = data[at - size : at]
            # After the field's tag comes its length, in one byte or two.
            start, length = (2, body[1]) if body[1] < 128 else (3, body[1] % 128 + body[2] * 128)
            yield kind, body[start : start + length].decode(errors="replace")
