"""The machine's own clocks, which neither time-machine nor freezegun can move."""

import contextlib
import ctypes
import importlib
import sys
import time
from collections.abc import Iterator

import pytest

_clock_gettime = ctypes.PyDLL(None).clock_gettime
_Timespec = ctypes.c_long * 2
# freezegun replaces this function wherever it is a module's attribute.
_monotonic = (time.monotonic,)


def wall_ns() -> int:
    """time-machine replaces every function of Python's that tells the date, so this asks libc."""
    _clock_gettime(time.CLOCK_REALTIME, now := _Timespec())
    return int(now[0] * 10**9 + now[1])


def monotonic() -> float:
    return _monotonic[0]()


class _RealTime:
    """The `time` module, less any travel."""

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)

    def time(self) -> float:
        return wall_ns() / 1e9

    def monotonic(self) -> float:
        return monotonic()


@contextlib.contextmanager
def real_time_in(*modules: str, but: str = "") -> Iterator[None]:
    """Import these modules. Within the block, their whole packages see the machine's clocks."""
    packages = {importlib.import_module(name).__name__.partition(".")[0] for name in modules}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            is_included = name.partition(".")[0] in packages and name != but
            if is_included and getattr(module, "time", None) is time:
                patch.setattr(module, "time", _RealTime())
        yield
