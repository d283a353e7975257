"""A cache of bounded size. It has no lock that a fork could leave held."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the values that were put last, up to a total weight."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: dict[Hashable, tuple[T, int]] = {}

    def get(self, key: Hashable) -> T | None:
        item = self._items.get(key)
        return item[0] if item else None

    def put(self, key: Hashable, value: T, weight: int = 1) -> T:
        self._items.pop(key, None)
        if weight <= self._capacity:
            self._items[key] = value, weight
        items = self._items.copy()
        excess = sum(each for _, each in items.values()) - self._capacity
        for oldest, (_, freed) in items.items():
            if excess <= 0:
                break
            self._items.pop(oldest, None)
            excess -= freed
        return value
