"""Importing the results, groups and chords that releases 0.1 and 0.2 stored.

    python -m kubemq_celery_backend.upgrade -A APP [--tasks FILE] [--groups FILE]

Run it after the last process of an earlier release has stopped, and before workers start again. It
is safe to run it twice, or again after it was interrupted.

Those releases kept a value on a channel named for its key, or in 0.2 on one of 16 shared inboxes.
They packed an inbox onto volumes, and kept large bodies on pages. Their keys are the same as ours.
"""

import argparse
import functools
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from celery.app.utils import find_app

from kubemq_celery_common import ConfigurationError, KubeMQError
from kubemq_celery_common.messages import Message
from kubemq_celery_common.names import channel_name
from kubemq_celery_common.reading import is_pad

from ._backend import KubeMQResultBackend
from ._format.entries import Entry, Kind
from ._format.tally import line
from ._store.channel import Channel

__all__ = ["Imported", "import_earlier"]

_INBOXES, _VOLUME_SPAN = 16, 65_536
_KINDS = {"value": Kind.VALUE, "final": Kind.FINAL, "reset": Kind.VALUE, "line": Kind.LINE}
_CHORD_LOG = re.compile(r"_chord-log--[0-9a-f]{24}\Z")
#: Channels and keys that held no results, or that are reached through an inbox.
_SKIPPED = re.compile(
    r"_(chord-(gate|counter)|inbox_\d+|volume_\d+_\d+|page_\w+|packing|log_\w+)--[0-9a-f]{24}\Z"
)
#: The community server leaves these characters off both ends of the names that it lists.
_TRIMMED = "_QUES."


class Imported(NamedTuple):
    #: How many states, groups and lines of chords were read.
    records: int
    #: What may have been left out, each as a sentence for the user.
    problems: list[str]


def import_earlier(app: Any, tasks: Iterable[str] = (), groups: Iterable[str] = ()) -> Imported:
    """Copy what earlier releases stored into the app's result backend.

    `tasks` and `groups` are IDs to look for beside those that the server lists. A chord's ID is
    that of its header's group.
    """
    if not isinstance(app.backend, KubeMQResultBackend):
        raise ConfigurationError("The app's result_backend is not KubeMQ")
    return _Importer(app.backend).run(list(tasks), list(groups))


class _Importer:
    def __init__(self, backend: KubeMQResultBackend) -> None:
        self._settings, self._log = backend._settings, backend._process.values.log
        self._records, self._problems = 0, list[str]()
        #: For each chord, the ID of the line that has each sequence number.
        self._chords: dict[str, dict[int, str]] = {}
        self._page = functools.lru_cache(maxsize=4)(self._read_page)

    def run(self, tasks: list[str], groups: list[str]) -> Imported:
        settings = self._settings
        channels = {settings.task_key(each) for each in tasks}
        channels |= {key(e) for e in groups for key in (settings.group_key, settings.chord_key)}
        if (listed := self._listed()) is None and not channels:
            self._problems.append(
                "This server cannot list its channels. Give the IDs of the tasks and groups that "
                "have channels of their own."
            )
        occupied = {name for name, waiting in (listed or {}).items() if waiting}
        for channel in sorted(channels | (occupied - {e.rstrip(_TRIMMED) for e in channels})):
            if not (
                _SKIPPED.search(channel) or self._import_channel(channel) or channel in channels
            ):
                self._problems.append(
                    f"{channel!r} is listed but empty. The server may have cut some of the "
                    f"characters {_TRIMMED} from the end of its name, so give that task's ID."
                )
        for number in range(_INBOXES):
            if listed is None or self._shared("inbox", number) in listed:
                self._import_inbox(number)
        return Imported(self._records, self._problems)

    def _listed(self) -> dict[str, int] | None:
        if (depths := self._log.client.list_channels()) is None:
            return None
        # The name of every channel of ours starts like this one's, however the prefix is encoded.
        ours = self._settings.task_key("a" * 30).partition("a" * 30)[0]
        start = self._settings.on_server("") + ours
        return {
            ours + name.removeprefix(each): waiting
            for name, waiting in depths.items()
            for each in (start, start.lstrip(_TRIMMED))
            if name.startswith(each)
        }

    def _import_channel(self, channel: str) -> bool:
        """Return whether the channel has any messages."""
        latest = None
        for latest in self._messages(channel):
            if latest.tags.get("format") == "1":
                self._import(channel, latest)
        if latest and latest.tags.get("format") == "1" and not _CHORD_LOG.search(channel):
            # So that forget() empties this channel too.
            self._append(
                Entry(channel, Kind.COPIED, id=f"{latest.id}+", timestamp=latest.timestamp)
            )
        return latest is not None

    def _import_inbox(self, number: int) -> None:
        inbox = self._shared("inbox", number)
        # A volume is numbered by the sequence numbers that it holds. The server drops old ones.
        volumes: list[str] = []
        removed = self._head_of(inbox).sequence - 1
        for volume in range(removed // _VOLUME_SPAN, -1, -1) if removed else ():
            name = self._shared("volume", number, volume)
            if not is_pad(self._head_of(name)):
                volumes.insert(0, name)
            elif volume < removed // _VOLUME_SPAN:
                break
        for name in volumes:
            for pack in self._messages(name):
                for message in self._unpack(pack):
                    self._import(message.tags["key"], message)
        for message in self._messages(inbox):
            if message.tags.get("format") == "2" and "key" in message.tags:
                self._import(message.tags["key"], message)

    def _unpack(self, pack: Message) -> Iterator[Message]:
        if "split" not in pack.tags:
            return
        contents = self._body_of(replace(pack, body=pack.body[int(pack.tags["split"]) :]))
        table, _, bodies = zlib.decompress(contents).partition(b"\n") if contents else (b"[]",) * 3
        start = 0
        for kind, size, lifetime, name, sequence, timestamp, key, page in json.loads(table):
            body, start = bodies[start : start + size], start + size
            tags = {"lifetime": str(lifetime), "key": key, "page": page}
            yield Message(pack.channel, body, tags, kind, name, 0, 0, sequence, timestamp)

    def _import(self, key: str, message: Message) -> None:
        if message.metadata not in _KINDS or _SKIPPED.search(key):
            return
        body = self._body_of(message)
        if _CHORD_LOG.search(key):
            entry = self._chord_line(key, message, body)
        else:
            kind = _KINDS[message.metadata] if body else Kind.ERASED
            lifetime = float(message.tags.get("lifetime", 0))
            entry = Entry(key, kind, body, lifetime, id=message.id)
        if entry:
            self._append(replace(entry, timestamp=message.timestamp))
            self._records += 1

    def _chord_line(self, key: str, message: Message, body: bytes) -> Entry | None:
        if key not in self._chords:
            opened = line(key, "opened", size=0)
            self._append(replace(opened, id="imported", timestamp=message.timestamp - 1))
        ids = self._chords.setdefault(key, {0: "imported"})
        text, _, payload = body.partition(b"\n")
        fields = json.loads(text or "{}")
        match fields.get("entry"):
            case "size":
                entry = line(key, "size", size=fields["size"])
            case "layout":
                entry = line(key, "structure", payload)
            case "added":
                entry = line(key, "added")
            case "part":
                payload = self._body_of(Message("", payload, {"page": fields.get("page", "")}))
                entry = line(key, "part", payload, task=fields["task"], position=fields["position"])
            case "fired":
                entry = line(key, "fired", upto=ids[max(e for e in ids if e <= fields["upto"])])
            case _:
                return None
        ids[int(message.tags.get("place", message.sequence))] = fields.get("token", message.id)
        return replace(entry, id=fields.get("token", message.id))

    def _append(self, entry: Entry) -> None:
        self._log.append(entry)
        self._log.tidy(entry.key)

    def _body_of(self, message: Message) -> bytes:
        page, _, name = message.tags.get("page", "").partition("/")
        return self._page(page).get(name, b"") if page else message.body

    def _read_page(self, page: str) -> dict[str, bytes]:
        channel = Channel(self._log.client, self._shared("page", page), expiring=True)
        return {each.id: each.body for each in channel.read().messages}

    def _head_of(self, name: str) -> Message:
        return Channel(self._log.client, name, expiring=True).steady_head()

    def _messages(self, name: str) -> Iterator[Message]:
        """Yield all that a channel holds. It removes only what hides the rest from a peek."""
        channel, whole = Channel(self._log.client, name, expiring=True), False
        while not whole:
            messages, whole = channel.read()
            yield from (each for each in messages if not is_pad(each))
            if not whole:
                channel.remove(channel.lasting(messages) or messages[:1])

    def _shared(self, *role: object) -> str:
        return channel_name(":".join([self._settings.result_channel_prefix, *map(str, role)]))


def main() -> None:
    def ids(path: str) -> list[str]:
        return list(filter(None, Path(path).read_text().splitlines()))

    parser = argparse.ArgumentParser(
        prog=f"python -m {__spec__.name}", description="Import what releases 0.1 and 0.2 stored."
    )
    parser.add_argument("-A", "--app", required=True, help="the Celery app, as for celery -A")
    parser.add_argument("--tasks", metavar="FILE", help="task IDs to look for, one a line")
    parser.add_argument("--groups", metavar="FILE", help="IDs of groups and of chords' headers")
    options = parser.parse_args()
    try:
        given = [ids(each) if each else [] for each in (options.tasks, options.groups)]
        records, problems = import_earlier(find_app(options.app), *given)
    except (ImportError, KubeMQError, OSError) as error:
        sys.exit(f"The import has stopped, and can be run again: {error}")
    print(f"Imported {records} records.")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
