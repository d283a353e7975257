"""Finding where a chord is kept. The process that applies it decides, and all members follow."""

from ._cache import Cache
from ._chord import Chord, Persist
from ._chord_channels import ChannelChord
from ._chord_shared import Due, SharedChord
from ._store import Store

_MOST_REMEMBERED = 256


class Chords:
    def __init__(self, store: Store, persist: Persist) -> None:
        self._store, self._persist = store, persist
        self._is_shared: Cache[bool] = Cache(_MOST_REMEMBERED)
        self._due: Cache[Due] = Cache(_MOST_REMEMBERED)

    def begin(self, group_id: str) -> Chord:
        if self._store.shared:
            self._is_shared.put(group_id, True)
        else:
            self._store.warn_if_crowded()
        chord = self.find(group_id)
        chord.open()
        return chord

    def set_size(self, group_id: str, size: int) -> None:
        chord = self.find(group_id)
        if self._store.shared and isinstance(chord, ChannelChord):
            # Celery also gives a size for each group inside a header, to which nothing reports.
            log = self._store.settings.group_channel(group_id, "chord-log")
            if not self._persist(self._store.surveyor.require).census[log].waiting:
                chord = self.begin(group_id)
        chord.set_size(size)

    def find(self, group_id: str) -> Chord:
        shared = self._is_shared.get(group_id)
        if shared is None:
            shared = self._is_shared.put(group_id, self._persist(self._shared(group_id).is_open))
        return (
            self._shared(group_id) if shared else ChannelChord(self._store, group_id, self._persist)
        )

    def _shared(self, group_id: str) -> SharedChord:
        return SharedChord(self._store, group_id, self._persist, self._due)
