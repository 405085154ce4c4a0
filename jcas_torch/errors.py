"""The exception type for invalid input."""


class InputError(ValueError):
    """A file or an argument is invalid. The message gives its name, the cause, and often a remedy.

    Example:
        >>> from jcas_torch import FolderDataset, InputError
        >>> try:
        ...     FolderDataset("nowhere")
        ... except InputError as error:
        ...     print(error)
        nowhere: no such directory
    """


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's `error` message, or its type name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
