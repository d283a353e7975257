"""Printing rows as they come. What users wrote is shown as text, and never acts on a terminal."""

import itertools
import json
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import click

#: The columns are as wide as this many first rows need.
_MEASURED = 100
#: These are too long for a table, and the arguments may have what their sender chose to hide.
_ONLY_IN_JSON = ("arguments", "traceback")


def printable(value: object) -> str:
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def warn(text: str) -> None:
    click.echo(printable(text), err=True)


def show(rows: Iterable[Mapping[str, Any]], as_json: bool, empty: str, *, err: bool = False) -> int:
    """Return how many rows there were."""
    rest, count = iter(rows), 0
    if not (first := list(itertools.islice(rest, _MEASURED))):
        click.echo("[]" if as_json else empty, err=err)
    elif as_json:
        for count, row in enumerate(itertools.chain(first, rest), 1):
            click.echo(("," if count > 1 else "[") + "\n  " + json.dumps(row), nl=False)
        click.echo("\n]")
    else:
        keys = [key for key in first[0] if key not in _ONLY_IN_JSON]
        head = {key: key.replace("_", " ").upper() for key in keys}
        widths = [max(len(printable(row[key])) for row in (head, *first)) for key in keys]
        for count, row in enumerate(itertools.chain([head], first, rest)):  # noqa: B007
            cells = (printable(row[key]) for key in keys)
            click.echo("  ".join(map(str.ljust, cells, widths)).rstrip(), err=err)
    return count


class Progress:
    """A count on the last line of a terminal, for work that takes more than a second."""

    def __init__(self) -> None:
        self._count, self._next, self._is_shown = 0, time.monotonic() + 1, False

    def add(self, count: int) -> None:
        self._count += count
        if time.monotonic() >= self._next and sys.stderr.isatty():
            click.echo(f"{self._count:,} tasks examined\r", nl=False, err=True)
            self._next, self._is_shown = time.monotonic() + 0.2, True

    def close(self) -> None:
        if self._is_shown:
            click.echo(f"{self._count:,} tasks examined", err=True)
