"""A cache of bounded size, which any thread of one process may use."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the values that were put last, up to a total weight."""

    def __init__(self, capacity: int) -> None:
        self._lock = threading.Lock()  # guards the two fields below
        self._room = capacity
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        item = self._items.get(key)
        return item[0] if item else None

    def put(self, key: Hashable, value: T, weight: int = 1) -> T:
        with self._lock:
            if replaced := self._items.pop(key, None):
                self._room += replaced[1]
            self._items[key] = value, weight
            self._room -= weight
            while self._room < 0 and self._items:
                self._room += self._items.popitem(last=False)[1][1]
        return value
