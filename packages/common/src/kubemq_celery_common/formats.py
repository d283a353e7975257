"""The one way to version a record of ours: its metadata is ``kind/version``."""

from typing import NamedTuple

from .errors import Refused
from .messages import Message

__all__ = ["Format"]


class Format(NamedTuple):
    kind: str
    #: The version that this release writes. It reads that one and all before it.
    version: int

    @property
    def label(self) -> str:
        return f"{self.kind}/{self.version}"

    def version_of(self, message: Message) -> int:
        """Return a record's version, or 0 if the message is of another kind."""
        kind, _, version = message.metadata.rpartition("/")
        if kind != self.kind or not (version.isdecimal() and len(version) < 10):
            return 0
        if int(version) > self.version:
            raise Refused(
                f"{message.channel!r} has a record in a newer format, {message.metadata!r}. "
                "Upgrade this process."
            )
        return int(version)
