"""Readers for option values, which often arrive as text from the environment.

Each returns a clean value or raises ValueError with what it expected.
"""

import math
import os
import re
from collections.abc import Callable
from datetime import timedelta

__all__ = ["count", "flag", "label", "positive_count", "positive_seconds", "seconds", "text"]

_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


def text_or_callable(value: object) -> str | Callable[[], str]:
    if not (callable(value) or isinstance(value, str)):
        raise ValueError("text, or a function that returns it")
    return value if callable(value) else value.strip()


def label(value: object) -> str:
    """Read a name in any letter case, or a number, such as that of a Redis database."""
    name = str(value).strip().lower()
    if type(value) is bool or not re.fullmatch("[a-z0-9_-]{1,64}", name):
        raise ValueError("at most 64 of the letters a to z, digits, '-' and '_'")
    return name


def flag(value: object) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("true or false") from None


def seconds(value: object) -> float:
    number = _number(value.total_seconds() if isinstance(value, timedelta) else value)
    if not 0 <= number < math.inf:
        raise ValueError("a number of seconds, 0 or more")
    return number


def positive_seconds(value: object) -> float:
    number = _number(value.total_seconds() if isinstance(value, timedelta) else value)
    if not 0 < number < math.inf:
        raise ValueError("a number of seconds above 0")
    return number


def count(value: object) -> int:
    return _whole(value, lowest=0)


def positive_count(value: object) -> int:
    return _whole(value, lowest=1)


def file(value: object) -> str:
    path = os.path.expanduser(str(value).strip())
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError("the path of a readable file")
    return path


def _whole(value: object, lowest: int) -> int:
    number = _number(value)
    if not (lowest <= number < 2**31 and number.is_integer()):
        raise ValueError(f"a whole number from {lowest} to {2**31 - 1}")
    return int(number)


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
