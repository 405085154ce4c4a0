import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import MaskWriter
from tests.data.builders import (
    BINARY_MASKS,
    CLASS_COLOURS,
    CLASS_NAMES,
    IMAGE_SIZE,
    MASKS,
    make_palette_image,
    save_image,
    stack_labels,
    write_dataset,
)


def remap_masks(*values, dtype=np.uint8):
    return [np.array(values, dtype)[mask] for mask in MASKS]


def make_optimized_palette_image(mask):
    """Return `mask` as a PNG optimiser saves it: with only the used colours, in a different palette order."""
    used_indices, indices = np.unique(3 - mask, return_inverse=True)
    return make_palette_image(indices, CLASS_COLOURS[3 - used_indices])


def make_rgba_mask(mask, colours):
    return np.dstack([np.array(colours, np.uint8)[mask], 255 * (mask > 0).astype(np.uint8)])


def make_instance_mask(instance_count, dtype=np.uint16):
    mask = np.zeros(IMAGE_SIZE, dtype)
    for index in range(instance_count):
        row, column = divmod(index, 21)
        mask[3 * row : 3 * row + 2, 3 * column : 3 * column + 2] = index + 1
    return mask


RGB_MASKS = [CLASS_COLOURS[mask] for mask in MASKS]
MASK_ENCODINGS = {
    "numbers": MASKS,
    "gaps": remap_masks(0, 7, 26, 33),
    "from one": remap_masks(1, 2, 3, 4),
    "grey levels": remap_masks(0, 85, 170, 255),
    "16-bit": remap_masks(0, 255, 1000, 40000, dtype=np.uint16),
    "numbers as RGB": [np.dstack([mask] * 3) for mask in MASKS],
    "palette": list(map(make_palette_image, MASKS)),
    "renumbered palettes": list(map(make_optimized_palette_image, MASKS)),
    "colours": RGB_MASKS,
    "palettes among colours": [make_palette_image(MASKS[0]), *RGB_MASKS[1:]],
    "palettes among numbers": [make_palette_image(MASKS[0]), *MASKS[1:]],
    "transparent background": [make_rgba_mask(mask, [(255,) * 3, *CLASS_COLOURS[1:]]) for mask in MASKS],
}


@pytest.mark.parametrize("masks", MASK_ENCODINGS.values(), ids=MASK_ENCODINGS)
def test_mask_encodings_give_same_labels(tmp_path, masks):
    dataset = FolderDataset(write_dataset(tmp_path, masks, classes_txt="\n".join(CLASS_NAMES)))
    assert dataset.classes == CLASS_NAMES
    assert dataset[0][1].dtype == torch.int64
    np.testing.assert_array_equal(stack_labels(dataset), MASKS)


@pytest.mark.parametrize(
    ("encoding", "mode"),
    [(encoding, None) for encoding in ("numbers", "gaps", "from one", "grey levels", "16-bit", "palette")]
    + [("grey levels", "L"), ("palette", "RGB"), ("renumbered palettes", "RGB"), ("colours", "RGB")],
)
def test_legend_reproduces_input_mask_encoding(tmp_path, encoding, mode):
    dataset = FolderDataset(write_dataset(tmp_path, MASK_ENCODINGS[encoding]))
    legend = Legend.model_validate_json(dataset.legend.model_dump_json())
    output_path = tmp_path / "written.png"
    MaskWriter().write_mask(output_path, legend.value_table[dataset[0][1]], legend)
    with Image.open(output_path) as written_mask, Image.open(tmp_path / "masks/p0.png") as input_mask:
        assert written_mask.mode == ("I;16" if encoding == "16-bit" else "P")
        np.testing.assert_array_equal(
            written_mask.convert(mode) if mode else written_mask,
            input_mask.convert(mode) if mode else input_mask,
        )


def test_numbered_legend_has_bright_distinct_colours():
    legend = Legend.from_classes(255)
    colours = legend.colour_table[:255]
    assert len(np.unique(colours, axis=0)) == 255
    assert colours.max(1).min() > 100
    with pytest.raises(InputError, match="255"):
        Legend.from_classes(256)


BINARY_ENCODINGS = {
    "0/255": [255 * mask for mask in BINARY_MASKS],
    "0/65535": [65535 * mask.astype(np.uint16) for mask in BINARY_MASKS],
    "1-bit": [mask > 0 for mask in BINARY_MASKS],
    "1-bit among 0/255": [BINARY_MASKS[0] > 0, *(255 * mask for mask in BINARY_MASKS[1:])],
    "black on transparent": [make_rgba_mask(mask, [(0, 0, 0)] * 2) for mask in BINARY_MASKS],
    "smooth edges": [
        Image.fromarray(255 * mask).filter(ImageFilter.GaussianBlur(0.7)) for mask in BINARY_MASKS
    ],
}


@pytest.mark.parametrize("masks", BINARY_ENCODINGS.values(), ids=BINARY_ENCODINGS)
def test_binary_encodings_give_same_labels(tmp_path, masks):
    dataset = FolderDataset(write_dataset(tmp_path, masks))
    assert dataset.classes == ["background", "foreground"]
    np.testing.assert_array_equal(stack_labels(dataset), BINARY_MASKS)


@pytest.mark.parametrize(
    ("masks", "name"),
    [
        (remap_masks(0, 1, 2, 255), "p{}.png"),
        (remap_masks(0, 10, 20, 255), "p{}.png"),
        (remap_masks(0, 1, 2, 255, dtype=np.uint16), "p{}.png"),
        (remap_masks(0, 1, 300, 65535, dtype=np.uint16), "p{}.png"),
        (remap_masks(0, 1, 2, -1, dtype=np.int32), "p{}.tif"),
        (remap_masks(0, 1, 2, 255, dtype=np.float32), "p{}.tif"),
        (remap_masks(*CLASS_COLOURS[:3], (224, 224, 192)), "p{}.png"),
    ],
)
def test_void_value_is_unlabelled(tmp_path, masks, name):
    dataset = FolderDataset(write_dataset(tmp_path, masks, f"masks/{name}"))
    np.testing.assert_array_equal(stack_labels(dataset), remap_masks(0, 1, 2, UNLABELLED))


THIN_LINE_MASKS = [np.eye(*IMAGE_SIZE, shift, np.uint8) for shift in range(4)]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        (BINARY_ENCODINGS["0/255"], BINARY_MASKS),
        ([255 * mask for mask in THIN_LINE_MASKS], THIN_LINE_MASKS),
        (MASK_ENCODINGS["grey levels"], MASKS),
        (RGB_MASKS, MASKS),
    ],
)
def test_jpeg_masks_snap_to_classes(tmp_path, masks, expected):
    rows = [f"{name},{r},{g},{b}" for name, (r, g, b) in zip(CLASS_NAMES, CLASS_COLOURS, strict=True)]
    table = {"classes_csv": "\n".join(rows)} if masks is RGB_MASKS else {}
    dataset = FolderDataset(write_dataset(tmp_path, masks, "masks/p{}.jpg", **table))
    actual = stack_labels(dataset)
    assert len(dataset.classes) == np.max(expected) + 1
    assert (actual == expected).mean() > 0.95
    assert ((actual != expected) & (actual != UNLABELLED)).mean() < 0.002


@pytest.mark.parametrize(
    ("masks", "error_pattern"),
    [(MASKS, "as PNG"), (remap_masks(0, 10, 20, 255), "as PNG"), (RGB_MASKS, "classes.csv")],
)
def test_jpeg_with_inseparable_classes_is_rejected(tmp_path, masks, error_pattern):
    with pytest.raises(InputError, match=rf"p\d.jpg.*{error_pattern}"):
        FolderDataset(write_dataset(tmp_path, masks, "masks/p{}.jpg"))


@pytest.mark.parametrize(
    "masks", [MASKS, RGB_MASKS, [make_rgba_mask(mask, [(9,) * 3, *CLASS_COLOURS[:3]]) for mask in MASKS]]
)
def test_scribbles_leave_zero_unlabelled(tmp_path, masks):
    dataset = FolderDataset(write_dataset(tmp_path, masks, "scribbles/p{}.png", classes_txt="a\nb\nc"))
    assert dataset.classes == ["a", "b", "c"]
    np.testing.assert_array_equal(stack_labels(dataset), remap_masks(UNLABELLED, 0, 1, 2))


@pytest.mark.parametrize("instance_counts", [(3, 5, 4), (12, 12), (300, 40)])
def test_instance_masks_require_merge_option(tmp_path, instance_counts):
    masks = list(map(make_instance_mask, instance_counts))
    write_dataset(tmp_path, masks, "masks/p{}_cp_masks.png", classes_txt="dish\ncell")
    with pytest.raises(InputError, match=r"_cp_masks.png.*dataset.merge=true"):
        FolderDataset(tmp_path)
    dataset = FolderDataset(tmp_path, merge=True)
    assert dataset.classes == ["dish", "cell"]
    np.testing.assert_array_equal(stack_labels(dataset), np.array(masks) > 0)


def test_merge_false_keeps_instance_ids_up_to_class_limit(tmp_path):
    assert len(FolderDataset(write_dataset(tmp_path, [make_instance_mask(12)]), merge=False).classes) == 13
    with pytest.raises(InputError, match="limit of 255 classes"):
        FolderDataset(write_dataset(tmp_path, [make_instance_mask(300)]), merge=False)


INCONSISTENT_PALETTE_MASKS = [
    make_palette_image(mask, np.vstack([CLASS_COLOURS[:1], CLASS_COLOURS[1:] ^ index]))
    for index, mask in enumerate(MASKS)
]
MIXED_BINARY_MASKS = [BINARY_MASKS[0], *(255 * mask for mask in BINARY_MASKS[1:])]


@pytest.mark.parametrize(
    ("masks", "error_pattern", "options", "expected"),
    [
        (remap_masks(0, 0, 50, 255), r"unlabelled=\[\]", {"unlabelled": []}, remap_masks(0, 0, 1, 2)),
        (remap_masks(0, 0, 50, 255), r"unlabelled=\[255\]", {"unlabelled": [255]}, remap_masks(0, 0, 1, 255)),
        (MIXED_BINARY_MASKS, "merge=true", {"merge": True}, BINARY_MASKS),
        (INCONSISTENT_PALETTE_MASKS, "palette=index", {"palette": "index"}, MASKS),
    ],
)
def test_ambiguous_mask_error_names_resolving_option(tmp_path, masks, error_pattern, options, expected):
    with pytest.raises(InputError, match=rf"p\d.png.*dataset.{error_pattern}"):
        FolderDataset(write_dataset(tmp_path, masks))
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, **options)), expected)


@pytest.mark.parametrize(
    ("mask", "error_pattern"),
    [(RGB_MASKS[1], "one encoding"), (MASKS[1].astype(np.float32) / 7, "must contain integers")],
)
def test_mask_with_inconsistent_encoding_is_rejected(tmp_path, mask, error_pattern):
    write_dataset(tmp_path, mask_name="masks/p{}.tif")
    save_image(mask, tmp_path / "masks/p1.tif")
    with pytest.raises(InputError, match=f"p1.tif.*{error_pattern}"):
        FolderDataset(tmp_path)


def test_snap_recovers_jpeg_class_colours(tmp_path):
    stripes = np.broadcast_to(np.arange(IMAGE_SIZE[1]) // 29, IMAGE_SIZE).clip(0, 1)
    dataset = FolderDataset(write_dataset(tmp_path, [CLASS_COLOURS[stripes + 1]], "masks/p{}.jpg"), snap=True)
    np.testing.assert_allclose(dataset.legend.colours, CLASS_COLOURS[1:3], atol=4)
    assert (stack_labels(dataset) == stripes).mean() > 0.98


def test_invalid_option_error_names_option(tmp_path):
    with pytest.raises(InputError, match="palette"):
        FolderDataset(write_dataset(tmp_path), palette="hue")


@pytest.mark.parametrize("foreground_colour", [(255, 255, 255), (250, 50, 80)])
def test_fully_transparent_mask_is_background(tmp_path, foreground_colour):
    masks = [*BINARY_MASKS[:3], 0 * BINARY_MASKS[3]]
    dataset = FolderDataset(
        write_dataset(
            tmp_path, [make_rgba_mask(mask, [(255, 255, 255), foreground_colour]) for mask in masks]
        )
    )
    np.testing.assert_array_equal(stack_labels(dataset), masks)
