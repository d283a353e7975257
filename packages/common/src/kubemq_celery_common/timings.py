"""The fixed waits, in seconds. They are in one object, so that tests can shorten them all."""

from dataclasses import dataclass, fields

__all__ = ["timings"]


@dataclass
class Timings:
    #: How often a process checks its own link, and asks after the processes that it relies on.
    beat: float = 0.5
    #: How long after such a check it may still act on a claim, or on a consumer's credit.
    lease: float = 2.0
    #: A process that has not answered for this long loses its claims. It must exceed the lease.
    silence: float = 3.0
    #: The pause after an error, and how long a cancelled consumer's messages wait for it.
    pause: float = 1.0
    #: How long to leave a problem that is unlikely to pass soon.
    again: float = 10.0
    #: How often maintenance looks for old messages, and tells producers that it is running.
    rounds: float = 5.0
    #: A process that has heard of no leader by this age does the maintenance that is due itself.
    no_leader: float = 60.0
    #: The longest of the server's own delays that we use.
    native_delay: float = 12.0
    #: A task that is due within this time goes to its queue. Celery's timer does the rest.
    early_enough: float = 2.0
    #: A take that was open at a server crash offers what it holds every 120 s.
    dead_take: float = 135.0
    #: A user's lock that has not been renewed for this long is free.
    lock: float = 10.0

    def shorten(self, factor: float) -> None:
        """Set each wait to its default times `factor`. All processes must agree on them."""
        for each in fields(self):
            setattr(self, each.name, getattr(Timings, each.name) * factor)


timings = Timings()
