"""Numba compilation with an on-disk cache. Graph-cut workers import this module, so it must not use torch."""

import ast
import hashlib
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.extending import is_jitted, register_jitable

JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
"""Division is not checked for zero, and multiply-add may be fused."""

INLINE_JIT_OPTIONS: Any = JIT_OPTIONS | {"forceinline": True}

IMPORT_ROOT = Path(__file__).parents[2]
"""The directory that contains the package."""


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` as a kernel that releases the GIL. A read-only or full cache only costs time."""
    # Numba invalidates its cache only when the kernel's own file changes, although it inlines functions and
    # constants from other files. It names the cache files after `__qualname__`.
    function.__qualname__ += f"_{_hash_source_with_imports(Path(inspect.getfile(function)))}"
    try:
        kernel = njit(cache=True, nogil=True, **JIT_OPTIONS)(function)
    except RuntimeError:  # Numba found no writable cache directory.
        _warn_unwritable_cache()
        return njit(nogil=True, **JIT_OPTIONS)(function)
    if is_jitted(kernel):  # False under NUMBA_DISABLE_JIT.
        _ignore_cache_write_errors(kernel)
    return kernel


def inline_function(function: Callable[..., Any]) -> Any:
    """Inline `function` into the kernels that call it. It remains callable from Python."""
    return register_jitable(**INLINE_JIT_OPTIONS)(function)


@cache
def _hash_source_with_imports(source_path: Path) -> str:
    """Return a digest of `source_path` and of every module of this package that it imports transitively."""
    source, import_digests = source_path.read_bytes(), ""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("jcas_torch"):
            # An imported name is either a member of the module or a submodule of the package.
            stem = IMPORT_ROOT.joinpath(*node.module.split("."))
            candidates = [stem.with_suffix(".py"), *(stem / f"{alias.name}.py" for alias in node.names)]
            import_digests += "".join(
                _hash_source_with_imports(path) for path in candidates if path.is_file()
            )
    return hashlib.sha256(source + import_digests.encode()).hexdigest()[:16]


def _ignore_cache_write_errors(kernel: Any) -> None:
    compile_and_save = kernel.compile

    def compile_signature(signature: Any) -> Any:
        try:
            return compile_and_save(signature)
        except OSError:
            _warn_unwritable_cache()
            # Numba registers the compiled code before saving it, so this call returns it from memory.
            return compile_and_save(signature)

    kernel.compile = compile_signature


@cache
def _warn_unwritable_cache() -> None:
    warnings.warn(
        "Numba's cache is read-only or full, so every run compiles again; set NUMBA_CACHE_DIR",
        stacklevel=1,
    )
