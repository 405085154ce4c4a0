"""Collection of input errors across the files of a dataset."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from jcas_torch.errors import InputError
from jcas_torch.utils.progress import track_progress

MAX_CONCURRENT_FILES = 4
"""The number of files that are decoded at once, which bounds memory on a machine with many cores."""


class ErrorCollector(list[str]):
    """Error messages collected over a dataset, so that one run reports all of them."""

    @contextmanager
    def collect_error(self) -> Iterator[None]:
        """Record and suppress an `InputError` raised in the block."""
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def map_items[T, R](
        self, function: Callable[[T], R], items: Sequence[T], title: str
    ) -> list[tuple[T, R]]:
        """Return `(item, function(item))` for each of `items`, recording and omitting those that fail.

        The calls run in threads, since decoders release the GIL. Errors are recorded in the order of `items`.
        """
        from jcas_torch.runtime.threads import imap_in_threads  # It imports torch, unlike jcas-check.

        def try_item(item: T) -> tuple[T, R] | str:
            try:
                return item, function(item)
            except InputError as error:
                return str(error)

        lazy_outcomes = imap_in_threads(try_item, items, lambda _: 1 / MAX_CONCURRENT_FILES)
        outcomes = list(track_progress(lazy_outcomes, title, len(items)))
        self.extend(outcome for outcome in outcomes if isinstance(outcome, str))
        return [outcome for outcome in outcomes if not isinstance(outcome, str)]

    def build_error(self) -> InputError:
        """Return one `InputError` that lists all distinct collected messages."""
        messages = list(dict.fromkeys(self))
        title = [f"{len(messages)} problems in the data:"] if len(messages) > 1 else []
        return InputError("\n  ".join(title + messages))

    def raise_errors(self) -> None:
        if self:
            raise self.build_error()
