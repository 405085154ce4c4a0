"""The images of a TIFF file: which of its series are data, and which file holds each OME image."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile, TiffPageSeries

from jcas_torch.errors import InputError
from jcas_torch.io.previews import ImageCandidate, remove_previews

SIS_TAG = 33560
"""The tag that Olympus software writes on the page that holds the measurements."""

UNDECLARED_SERIES_KINDS = ("generic", "uniform", "shaped")
"""tifffile forms these series from the shapes of pages. No metadata says that each is a separate image."""


class TiffImage(NamedTuple):
    file: TiffFile
    series: TiffPageSeries
    ome_pixels: Element | None = None
    """The series' `Pixels` element in the OME metadata."""
    primary_path: Path | None = None
    """For an OME image whose planes are in several files, the other file that holds its first plane."""

    @property
    def ome_attributes(self) -> dict[str, str]:
        return {} if self.ome_pixels is None else self.ome_pixels.attrib


def open_images(path: Path) -> dict[str, TiffImage]:
    """Open the TIFF at `path`, and return its images by series index, without previews and masks.

    A GeoTIFF's are keyed by page index, as GDAL addresses them. All share one `TiffFile`, which the caller
    closes.
    """
    with ExitStack() as exit_stack:
        file = exit_stack.enter_context(TiffFile(path))
        ome_root, ome_images = _read_ome_images(path, file)
        if ome_root is not None:
            # Micro-Manager's own index joins all stage positions into one series, whichever file is opened.
            file.close()
            xml = ElementTree.tostring(ome_root, "unicode")
            file = exit_stack.enter_context(TiffFile(path, omexml=xml, is_mmstack=False))
        if len(ome_images) != len(file.series):
            if len(ome_images) > 1:
                raise InputError(f"{path}: cannot be read: its OME metadata does not match its pages")
            ome_images = ome_images[:1] + [(None, None)] * (len(file.series) - len(ome_images))
        images = {
            str(series.keyframe.index if series.keyframe.is_geotiff else index): TiffImage(
                file, series, *ome_image
            )
            for index, (series, ome_image) in enumerate(zip(file.series, ome_images, strict=True))
        }
        images = _select_data_images(path, images) if len(images) > 1 else images
        if not images:
            raise InputError(f"{path}: cannot be read: it contains no image")
        exit_stack.pop_all()
    return images


def _select_data_images(path: Path, images: dict[str, TiffImage]) -> dict[str, TiffImage]:
    def describe_image(image: TiffImage) -> ImageCandidate:
        page = image.series.keyframe
        return ImageCandidate(
            image.series.name,
            (page.imagelength, page.imagewidth),
            (page.dtype, page.samplesperpixel),
            image.series.kind not in UNDECLARED_SERIES_KINDS,
            image.ome_attributes.get("PhysicalSizeX"),
        )

    images = {key: image for key, image in images.items() if not image.series.keyframe.is_mask}
    images = {key: image for key, image in images.items() if not image.series.keyframe.is_reduced} or images
    # Olympus software stores an 8-bit rendering of the same size before the measurements.
    images = {key: image for key, image in images.items() if SIS_TAG in image.series.keyframe.tags} or images
    keys = remove_previews({key: describe_image(image) for key, image in images.items()})
    shape_counts = Counter(
        (series.name, series.shape)
        for series in (images[key].series for key in keys)
        if series.kind in UNDECLARED_SERIES_KINDS
    )
    if (series_count := max(shape_counts.values(), default=0)) > 1:
        raise InputError(
            f"{path}: a stack of {series_count} images, each saved as a series, which may be channels, "
            "slices or separate images; save it as OME-TIFF, or save each image as a separate file"
        )
    return {key: images[key] for key in keys}


def _read_ome_images(
    path: Path, file: TiffFile
) -> tuple[Element | None, list[tuple[Element | None, Path | None]]]:
    """Return the OME metadata with which to reopen `file`, if any, and the images that have planes in it.

    Each file of a multi-file acquisition lists the images of all files, or refers to a file that does. The
    returned metadata lists only those of `file`. An image is given as in `TiffImage`.
    """
    try:
        root = ElementTree.fromstring(file.ome_metadata or "")
    except ElementTree.ParseError:
        return None, []
    file_uuid, reference = root.get("UUID"), root.find("{*}BinaryOnly")
    if reference is not None:
        if not (metadata_path := path.with_name(Path(reference.get("MetadataFile", "")).name)).is_file():
            return None, []
        root = ElementTree.fromstring(_read_ome_xml(metadata_path))
        root.attrib.pop("UUID", None)
    uuids = root.findall("{*}Image/{*}Pixels/{*}TiffData/{*}UUID")
    # The UUID still identifies a renamed file.
    local_uuids = {uuid for uuid in uuids if file_uuid and (uuid.text or "").strip() == file_uuid} or {
        uuid for uuid in uuids if uuid.get("FileName", "").casefold() == path.name.casefold()
    }
    images: list[tuple[Element | None, Path | None]] = []
    listed_images, foreign_images = root.findall("{*}Image"), set()
    for image in listed_images:
        blocks = [(block, block.find("{*}UUID")) for block in image.findall("{*}Pixels/{*}TiffData")]
        if not any(uuid is None or uuid in local_uuids or not local_uuids for _, uuid in blocks):
            foreign_images.add(image)
            continue
        first_uuid = min(blocks, key=lambda block: _get_plane_index(block[0]))[1]
        primary_path = None
        if first_uuid is not None and local_uuids and first_uuid not in local_uuids:
            primary_path = path.parent / first_uuid.get("FileName", "")
        images.append((image.find("{*}Pixels"), primary_path))
        for block, uuid in blocks:
            if uuid is not None and uuid in local_uuids:
                block.remove(uuid)  # A block without a UUID refers to the open file.
    if not images:
        return None, [(root.find("{*}Image/{*}Pixels"), None)]
    root[:] = [child for child in root if child not in foreign_images]
    return root if reference is not None or len(listed_images) > 1 else None, images


def _get_plane_index(block: Element) -> tuple[int, ...]:
    return tuple(int(block.get(f"First{axis}", 0)) for axis in "TZC")


def _read_ome_xml(path: Path) -> str | bytes:
    """Return the OME metadata of a companion file, or of another TIFF."""
    if path.suffix.lower() in (".ome", ".xml"):
        return path.read_bytes()
    with TiffFile(path) as file:
        return file.ome_metadata or ""
