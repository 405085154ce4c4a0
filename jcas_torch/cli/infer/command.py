"""The inference command. It validates its paths before importing torch."""

import gc
import os
from importlib import import_module
from typing import Any

from jcas_torch.cli.config import InferOptions, launch_command
from jcas_torch.cli.interrupts import guard_imports, handle_interrupt
from jcas_torch.errors import InputError
from jcas_torch.utils.optional_imports import require_extra


@handle_interrupt()
def main() -> None:
    launch_command("infer", run_inference)


def run_inference(config: dict[str, Any]) -> None:
    options = InferOptions.from_mapping(config)
    for path in filter(None, (options.checkpoint, options.input, options.masks, options.styles)):
        if not os.path.exists(path):  # noqa: PTH110, since Path.exists raises on a name that is too long
            raise InputError(f"{path}: no such file or directory")
    if not options.masks and (
        mask_option_keys := [key for key, value in options.dataset.items() if value is not None]
    ):
        raise InputError(
            f"dataset.{mask_option_keys[0]}: is an option for reading masks, so it needs masks=DIR"
        )
    for key in "split", "min_size":
        if getattr(options, key) and not (options.objects or options.outlines):
            raise InputError(f"{key}: is an option for objects, so it needs objects=true or outlines=FORMAT")
    # Importing torch creates a million long-lived objects; GC passes over them would take 20% of start-up.
    gc.disable()
    with guard_imports():
        from jcas_torch.cli.infer.job import run_inference_job

        if options.outlines:
            with require_extra("geo", "outlines"):
                import_module("jcas_torch.reporting.outline_files")
    gc.freeze()
    gc.enable()
    run_inference_job(options)
