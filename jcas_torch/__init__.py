"""Semantic segmentation from a few labelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jcas_torch.constants import UNLABELLED
from jcas_torch.errors import InputError

if TYPE_CHECKING:
    from jcas_torch.boosting.classifier import BoostedClassifier
    from jcas_torch.data.folder import FolderDataset
    from jcas_torch.field.random_field import RandomField
    from jcas_torch.interactive.segmenter import LiveSegmenter
    from jcas_torch.segmenter import Segmenter

__all__ = [
    "UNLABELLED",
    "BoostedClassifier",
    "FolderDataset",
    "InputError",
    "LiveSegmenter",
    "RandomField",
    "Segmenter",
]

# Imported lazily: graph-cut worker processes import this package, and must not import torch.
_LAZY_EXPORT_MODULES = {
    "BoostedClassifier": "boosting.classifier",
    "FolderDataset": "data.folder",
    "LiveSegmenter": "interactive.segmenter",
    "RandomField": "field.random_field",
    "Segmenter": "segmenter",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
