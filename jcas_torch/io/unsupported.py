"""The image formats that are not read, each with its name and a way to convert it."""

from pathlib import Path

BIO_FORMATS_ADVICE = (
    "convert it with Bio-Formats, which keeps its metadata: bfconvert -noflat FILE FILE.ome.tif"
)

FORMAT_NAMES_BY_ADVICE = {
    BIO_FORMATS_ADVICE: {
        "Zeiss CZI": ".czi",
        "Zeiss LSM": ".lsm",
        "Zeiss ZVI": ".zvi",
        "Nikon ND2": ".nd2",
        "Leica LIF": ".lif",
        "Leica SCN": ".scn",
        "Olympus": ".oib .oif .oir .vsi",
        "Imaris": ".ims",
        "DeltaVision": ".dv",
        "MetaMorph": ".stk",
        "Gatan DigitalMicrograph": ".dm3 .dm4",
        "MRC": ".mrc",
        "Hamamatsu NDPI": ".ndpi",
        "Akoya QPTIFF": ".qptiff",
        "Ventana BIF": ".bif",
    },
    "convert it to OME-Zarr with bioformats2raw": {"MIRAX": ".mrxs"},
    "convert its series to NIfTI with dcm2niix": {"DICOM": ".dcm .dicom"},
    "save it as NIfTI from 3D Slicer or ITK-SNAP, and a segmentation as a labelmap of its whole volume": {
        "NRRD": ".nrrd .nhdr",
        "MetaImage": ".mha .mhd",
    },
    "convert it to GeoTIFF with gdal_translate FILE FILE.tif": {
        "JPEG 2000": ".jp2 .j2k",
        "ECW": ".ecw",
        "MrSID": ".sid",
        "netCDF": ".nc",
        "GDAL virtual raster": ".vrt",
    },
    "convert a map with gdal_translate FILE FILE.tif, or save a scan as NIfTI": {
        "ERDAS, ENVI or Analyze": ".img .hdr"
    },
    "unpack it to a directory whose name ends in .zarr": {"zipped Zarr": ".ozx .zarr.zip"},
    "develop it to a 16-bit TIFF": {"camera raw": ".raw .dng .cr2 .cr3 .nef .arw .raf .orf .rw2"},
    "save its array with tifffile.imwrite": {"NumPy": ".npy", "HDF5": ".h5 .hdf5 .emd", "FITS": ".fits"},
    "save it as TIFF, PNG or JPEG": {
        "AVIF": ".avif",
        "JPEG XL": ".jxl",
        "OpenEXR": ".exr",
        "Photoshop": ".psd",
        "Targa": ".tga",
        "GIMP": ".xcf",
    },
    "save its frames as image files": {"video": ".mp4 .mov .avi .mkv .webm .m4v .mpg .wmv"},
}
"""The extensions of each format, by the format's name, by the advice that applies to it."""

DESCRIPTIONS_BY_SUFFIX = {
    suffix: f"in the unsupported {name} format; {advice}"
    for advice, suffixes_by_name in FORMAT_NAMES_BY_ADVICE.items()
    for name, suffixes in suffixes_by_name.items()
    for suffix in suffixes.split()
}


def describe_unsupported_image(path: Path) -> str | None:
    """Return the format of `path` and advice, to follow "is", or None if its extension is not listed."""
    suffixes = Path(path.name.lower().removesuffix(".gz")).suffixes
    return DESCRIPTIONS_BY_SUFFIX.get("".join(suffixes[-2:])) or DESCRIPTIONS_BY_SUFFIX.get(
        "".join(suffixes[-1:])
    )
