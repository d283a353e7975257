"""The metric series that a real server would have, and would keep until it restarts.

A series with no client ID is one that the server keeps for the channel as a whole.
"""

from .._broker import Series


class Metrics:
    def __init__(self) -> None:
        self.series: set[Series] = set()

    def sent(self, pattern: str, channel: str, client_id: str = "") -> None:
        self.series.add(Series(client_id, channel, f"{pattern}/send"))

    def received(self, pattern: str, channel: str, client_id: str = "") -> None:
        self.series.add(Series(client_id, channel, f"{pattern}/receive"))
