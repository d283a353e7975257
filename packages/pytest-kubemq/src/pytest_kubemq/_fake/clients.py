"""The store's list of its clients, which outlives a crash, and the file that shows it."""

import itertools
import secrets
import struct
import zlib
from pathlib import Path

_ADD, _DELETE = 1, 2


class Clients:
    def __init__(self) -> None:
        self._records = [struct.pack("<I", 1)]
        self._path: Path | None = None
        self._run, self._numbers = "", itertools.count()
        #: The client that the running server keeps for itself.
        self.own = ""

    def write_to(self, path: Path) -> None:
        """Keep the file up to date from now on."""
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(self._records))

    def begin_run(self, host: str) -> None:
        self._run = f"{host.replace('.', '_')}-queue-pool_client-{secrets.token_hex(6)}"
        self.own = self.add()

    def add(self) -> str:
        name = f"{self._run}{next(self._numbers):010d}"
        self._record(_ADD, name)
        return name

    def delete(self, name: str) -> None:
        self._record(_DELETE, name)

    def _record(self, kind: int, name: str) -> None:
        text = name.encode()
        length = [len(text)] if len(text) < 128 else [len(text) % 128 + 128, len(text) // 128]
        body = bytes([0x0A, *length]) + text
        self._records.append(struct.pack("<II", kind << 24 | len(body), zlib.crc32(body)) + body)
        if self._path:
            with self._path.open("ab") as file:
                file.write(self._records[-1])
