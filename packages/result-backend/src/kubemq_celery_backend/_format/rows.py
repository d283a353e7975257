"""Many bodies in one: a line of JSON with a row for each, and then the bodies.

A row is the size of its body, followed by a fixed number of fields.
"""

import json
from collections.abc import Iterable, Sequence
from types import UnionType
from typing import Any

Row = tuple[Sequence[Any], bytes]


def join_rows(rows: Iterable[Row]) -> bytes:
    rows = list(rows)
    table = json.dumps([[len(body), *fields] for fields, body in rows], separators=(",", ":"))
    return b"".join([table.encode(), b"\n", *(body for _, body in rows)])


def split_rows(data: bytes, types: Sequence[type | UnionType]) -> list[Row]:
    """Raise ValueError unless the fields of each row have those types."""
    line, _, bodies = data.partition(b"\n")
    rows: list[Row] = []
    start = 0
    try:
        for size, *fields in json.loads(line):
            body = bodies[start : start + size]
            typed = len(fields) == len(types) and all(map(isinstance, fields, types))
            if len(body) != size or not typed:
                raise ValueError("a row does not have the form of its kind")
            rows.append((fields, body))
            start += size
    except (RecursionError, TypeError) as error:
        raise ValueError(f"not a table of rows: {error}") from None
    return rows
