"""A cache that retains a decoded file while its windows are being read."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from jcas_torch.utils.filesystem import get_file_version


class DecodedFileCache[T]:
    """A cache shared by all threads, in which each thread retains its last two files (image and mask).

    With a single capacity for all threads, threads that read different files would evict each other's.
    """

    def __init__(self, read_file: Callable[[Path], T]) -> None:
        self.read_file, self.lock = read_file, threading.Lock()
        self.clear_entries()

    def __call__(self, path: Path) -> T:
        key = get_file_version(path)
        retained = vars(self.thread_local).setdefault("retained", deque(maxlen=2))
        with self.lock:
            if (decoded := self.entries.get(key)) is None:
                decoded = self.entries[key] = self.read_file(path)
        if not retained or retained[-1] is not decoded:
            retained.append(decoded)
        return decoded

    def clear_entries(self) -> None:
        """Drop all entries. Use it if a file may have changed with the same `stat`, as a Zarr store can."""
        self.entries: WeakValueDictionary[tuple[Path, int, int, int], T] = WeakValueDictionary()
        self.thread_local = threading.local()
