"""Many bodies in one: a line of JSON with a row for each, then the bodies. No I/O.

A row has a fixed number of fields, and the second place in it holds the size of its body.
"""

import json
from collections.abc import Sequence
from types import UnionType
from typing import Any

Row = tuple[list[Any], bytes]


def join_rows(rows: Sequence[Row]) -> bytes:
    table = [[fields[0], len(body), *fields[1:]] for fields, body in rows]
    return b"".join([json.dumps(table).encode(), b"\n", *(body for _, body in rows)])


def split_rows(data: bytes, types: Sequence[type | UnionType]) -> list[Row]:
    """Raise ValueError unless the fields of each row have those types."""
    line, _, bodies = data.partition(b"\n")
    rows, start = [], 0
    try:
        for first, size, *rest in json.loads(line):
            fields, body = [first, *rest], bodies[start : start + size]
            if (
                len(body) != size
                or len(fields) != len(types)
                or not all(map(isinstance, fields, types))
            ):
                raise ValueError("a row does not have the form of its kind")
            rows.append((fields, body))
            start += size
    except (RecursionError, TypeError) as error:
        raise ValueError(f"not a table of rows: {error}") from None
    return rows
