"""Saves edits on a background thread, since writing a large image would block the GUI."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from qtpy.QtCore import QObject, Signal

from jcas_torch.errors import InputError


class BackgroundWriter(QObject):
    """Each save waits for the previous one, so the files are never more than one edit out of date."""

    saved = Signal()
    failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self._executor = ThreadPoolExecutor(1, "jcas-save")
        self._pending_write: Future[None] | None = None
        self._unsaved: dict[str, Callable[[], None]] = {}

    def schedule_write(self, content_name: str, write_file: Callable[[], None]) -> None:
        """Schedule `write_file`, in place of any failed write of `content_name`, such as "strokes"."""
        self._wait_for_write()
        self._unsaved[content_name] = write_file
        self._pending_write = self._executor.submit(self._write_unsaved_files)

    def flush_writes(self) -> bool:
        """Wait for the pending write, retry failed ones, and return whether all have succeeded."""
        self._wait_for_write()
        self._write_unsaved_files()
        return not self._unsaved

    def _wait_for_write(self) -> None:
        if future := self._pending_write:
            self._pending_write = None
            future.result()

    def _write_unsaved_files(self) -> None:
        for content_name, write_file in list(self._unsaved.items()):
            try:
                write_file()
            except InputError as error:
                self.failed.emit(f"Your {content_name} are not saved yet. {error}")
            else:
                del self._unsaved[content_name]
                self.saved.emit()
