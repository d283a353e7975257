"""Events, which reach whoever is subscribed, and Events Store, which also keeps them."""

import contextlib
import dataclasses
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from kubemq.grpc import kubemq_pb2 as pb

from .._settings import Settings
from . import errors, names
from .clock import SECOND, Clock
from .errors import Refusal
from .queues import new_id

Deliver = Callable[[pb.EventReceive], None]

_STORE_CLIENT_ID = re.compile(r"[a-zA-Z0-9_-]+")
_NEEDS_VALUE = {
    pb.Subscribe.StartAtSequence: errors.START_SEQUENCE,
    pb.Subscribe.StartAtTime: errors.START_TIME,
    pb.Subscribe.StartAtTimeDelta: errors.START_DELTA,
}


@dataclasses.dataclass(eq=False)
class _Group:
    """Subscribers that take turns. One outside any group is a group of one."""

    members: deque[Deliver] = dataclasses.field(default_factory=deque)
    last_sequence: int = 0

    def deliver(self, event: pb.EventReceive) -> None:
        self.members[0](event)
        self.members.rotate(-1)
        self.last_sequence = event.Sequence


@dataclasses.dataclass
class Log:
    """An Events Store channel. Its groups stay, with their places, when their members leave."""

    events: deque[pb.EventReceive] = dataclasses.field(default_factory=deque)
    last_sequence: int = 0
    groups: dict[tuple[str, str], _Group] = dataclasses.field(default_factory=dict)


class Events:
    def __init__(self, clock: Clock, settings: Settings, is_full: Callable[[], bool]) -> None:
        self._is_full = is_full
        self._clock = clock
        self._retention = int(settings.retention_seconds * SECOND)
        self._max_subscribers = settings.max_subscribers
        self.logs: defaultdict[str, Log] = defaultdict(Log)
        # Live subscriptions, by channel or pattern and then by group.
        self.topics: dict[str, dict[object, _Group]] = {}
        self._patterns: dict[str, list[str]] = {}
        self._store_clients: set[str] = set()

    def publish(self, event: pb.Event) -> pb.Result:
        """`Sent` is true even if nobody listens, or the store cannot hold the name."""
        channel = event.Channel
        names.check_client(event.ClientID)
        names.check_topic(channel)
        if names.has_wildcard(channel):
            raise Refusal(errors.WILDCARD)
        if not event.Metadata and not event.Body:
            raise Refusal(errors.EMPTY_MESSAGE)
        received = pb.EventReceive(
            EventID=event.EventID or new_id(),
            Channel=channel,
            Metadata=event.Metadata,
            Body=event.Body,
            Tags=event.Tags,
        )
        if event.Store:
            if not names.store_error(names.EVENTS_STORE_FOLDER, channel) and self._fits(channel):
                self._store(received)
        elif not names.has_empty_word(channel):
            words = channel.split(".")
            wild = [name for name, parts in self._patterns.items() if names.matches(parts, words)]
            for topic in (channel, *wild):
                for group in self.topics.get(topic, {}).values():
                    group.deliver(received)
        return pb.Result(EventID=received.EventID, Sent=True)

    def subscribe(
        self, request: pb.Subscribe, deliver: Deliver
    ) -> contextlib.AbstractContextManager[None]:
        if request.SubscribeTypeData not in (pb.Subscribe.Events, pb.Subscribe.EventsStore):
            raise Refusal(errors.SUBSCRIBE_TYPE)
        names.check_client(request.ClientID)
        names.check_topic(request.Channel)
        if request.SubscribeTypeData == pb.Subscribe.Events:
            return self._subscribe_live(request, deliver)
        return self._subscribe_stored(request, deliver)

    @contextlib.contextmanager
    def _subscribe_live(self, request: pb.Subscribe, deliver: Deliver) -> Iterator[None]:
        topic, key = request.Channel, request.Group or object()
        if request.EventsStoreTypeData:
            raise Refusal(errors.START_WITHOUT_STORE)
        if names.has_empty_word(topic):
            raise Refusal(errors.BAD_SUBJECT)
        groups = self.topics.setdefault(topic, {})
        group = groups.setdefault(key, _Group())
        group.members.append(deliver)
        if names.has_wildcard(topic):
            self._patterns[topic] = topic.split(".")
        try:
            yield
        finally:
            group.members.remove(deliver)
            if not group.members:
                del groups[key]
            if not groups:
                del self.topics[topic]
                self._patterns.pop(topic, None)

    @contextlib.contextmanager
    def _subscribe_stored(self, request: pb.Subscribe, deliver: Deliver) -> Iterator[None]:
        self._check_stored(request)
        log = self._log(request.Channel)
        key = ("group", request.Group) if request.Group else ("client", request.ClientID)
        if key not in log.groups:  # One that returns resumes, whatever start it asks for.
            if 0 < self._max_subscribers <= len(log.groups):
                raise Refusal(errors.TOO_MANY_SUBSCRIPTIONS)
            log.groups[key] = _Group(last_sequence=self._start(request, log))
        group = log.groups[key]
        group.members.append(deliver)
        self._store_clients.add(request.ClientID)
        for event in log.events:
            if event.Sequence > group.last_sequence:
                group.deliver(event)
        try:
            yield
        finally:
            group.members.remove(deliver)
            self._store_clients.remove(request.ClientID)

    def _check_stored(self, request: pb.Subscribe) -> None:
        start = request.EventsStoreTypeData
        if not _STORE_CLIENT_ID.fullmatch(request.ClientID):
            raise Refusal(errors.BAD_CLIENT_ID)
        if request.ClientID in self._store_clients:
            raise Refusal(errors.CLIENT_ID_IN_USE)
        if names.has_wildcard(request.Channel):
            raise Refusal(errors.WILDCARD)
        if not start:
            raise Refusal(errors.NO_START)
        if start in _NEEDS_VALUE and request.EventsStoreTypeValue <= 0:
            raise Refusal(_NEEDS_VALUE[start])
        if error := names.store_error(names.EVENTS_STORE_FOLDER, request.Channel):
            raise Refusal(errors.BAD_STORE_SUBJECT if error == errors.BAD_PUBLISH else error)
        if not self._fits(request.Channel):
            raise Refusal(errors.TOO_MANY_CHANNELS)
        if request.Group and ":" in request.Channel + request.Group:
            raise Refusal(errors.BAD_DURABLE_NAME)

    def _fits(self, channel: str) -> bool:
        return channel in self.logs or not self._is_full()

    def _start(self, request: pb.Subscribe, log: Log) -> int:
        """The last sequence that a new subscriber does not want."""
        value = request.EventsStoreTypeValue
        match request.EventsStoreTypeData:
            case pb.Subscribe.StartFromFirst:
                return 0
            case pb.Subscribe.StartFromLast:
                return log.last_sequence - 1
            case pb.Subscribe.StartAtSequence:
                return value - 1
            case pb.Subscribe.StartAtTime:
                since = value
            case pb.Subscribe.StartAtTimeDelta:
                since = self._clock.after(-value)
            case _:
                return log.last_sequence
        return max((event.Sequence for event in log.events if event.Timestamp < since), default=0)

    def _store(self, event: pb.EventReceive) -> None:
        log = self._log(event.Channel)
        event.Sequence = log.last_sequence = log.last_sequence + 1
        event.Timestamp = self._clock.now()
        log.events.append(event)
        for group in log.groups.values():
            if group.members:
                group.deliver(event)

    def _log(self, channel: str) -> Log:
        """A store channel, less the events that retention has taken."""
        log, cutoff = self.logs[channel], self._clock.now() - self._retention
        while log.events and log.events[0].Timestamp <= cutoff:
            log.events.popleft()
        return log
