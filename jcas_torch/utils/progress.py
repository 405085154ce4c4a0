"""Progress bars."""

import os
import threading
from collections.abc import Iterable
from multiprocessing import parent_process

from tqdm.auto import tqdm

FORCE_PROGRESS_VARIABLE = "JCAS_PROGRESS"
"""If this environment variable is set, progress bars are also written to a pipe, for its reader to parse."""


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """Wrap `items` in a progress bar, shown only on a terminal or in a notebook, and only for a long step."""
    # Only the main thread of rank 0 shows a bar. Worker threads and worker processes do not.
    is_worker = threading.current_thread() is not threading.main_thread() or parent_process()
    if is_worker or os.environ.get("RANK", "0") != "0":
        return items
    disable = False if FORCE_PROGRESS_VARIABLE in os.environ else None
    return tqdm(items, title, total, leave=False, disable=disable, delay=0.5, dynamic_ncols=True)
