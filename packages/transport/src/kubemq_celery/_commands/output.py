"""Printing rows as they come. What users wrote is shown as text, and never acts on a terminal."""

import itertools
import json
from collections.abc import Iterable
from typing import NamedTuple

import click

#: The columns are as wide as this many first rows need.
_MEASURED = 100


def printable(value: object) -> str:
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(rows: Iterable[NamedTuple], as_json: bool, empty: str) -> None:
    rest = iter(rows)
    if not (first := list(itertools.islice(rest, _MEASURED))):
        click.echo("[]" if as_json else empty)
    elif as_json:
        for number, row in enumerate(itertools.chain(first, rest)):
            click.echo(("," if number else "[") + "\n  " + json.dumps(row._asdict()), nl=False)
        click.echo("\n]")
    else:
        head = [[key.replace("_", " ").upper() for key in first[0]._fields], *first]
        widths = [max(len(printable(e)) for e in column) for column in zip(*head, strict=True)]
        for line in itertools.chain(head, rest):
            click.echo("  ".join(map(str.ljust, map(printable, line), widths)).rstrip())
