import numpy as np
import pytest

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data.class_table import NO_CLASS_CODE, assign_labels
from tests.data.builders import (
    CLASS_COLOURS,
    CLASS_NAMES,
    MASKS,
    make_palette_image,
    stack_labels,
    write_dataset,
)

# The colours are not in ascending order, so the expected labels can only come from the class table.
SHUFFLED_COLOURS = CLASS_COLOURS[[2, 0, 3, 1]]
RGB_MASKS = [SHUFFLED_COLOURS[mask] for mask in MASKS]


def format_rows(row_template):
    return "".join(
        row_template.format(name, *colour) + "\r\n"
        for name, colour in zip(CLASS_NAMES, SHUFFLED_COLOURS, strict=True)
    )


CLASS_TABLE_FILES = {
    "cvat": {"labelmap_txt": "# label:color_rgb:parts:actions\n" + format_rows("{}:{},{},{}::")},
    "csv": {"class_dict_csv": "name, r, g, b\n" + format_rows("{}, {}, {}, {}")},
    "no header": {"classes_csv": format_rows("{},{},{},{}")},
    "spreadsheet": {
        "Legend_csv": "\ufeffMy classes;;;\n;;;\nRed;Green;Blue;Class\n" + format_rows('{1};{2};{3};"{0}"')
    },
}


@pytest.mark.parametrize("table", CLASS_TABLE_FILES.values(), ids=CLASS_TABLE_FILES)
@pytest.mark.parametrize(
    "masks", [RGB_MASKS, MASKS, [make_palette_image(3 - m, SHUFFLED_COLOURS[::-1]) for m in MASKS]]
)
def test_class_table_defines_names_and_colour_order(tmp_path, table, masks):
    dataset = FolderDataset(write_dataset(tmp_path, masks, labels_csv="file,weather\np0,rain", **table))
    assert dataset.classes == CLASS_NAMES
    np.testing.assert_array_equal(dataset.legend.colours, SHUFFLED_COLOURS)
    np.testing.assert_array_equal(stack_labels(dataset), MASKS)


def test_unlisted_colour_requires_unlabelled_or_snap_option(tmp_path):
    masks = np.array(RGB_MASKS)
    masks[2, 0, 0] = 61, 240, 60
    write_dataset(tmp_path, masks, **CLASS_TABLE_FILES["cvat"])
    with pytest.raises(InputError, match=r"p2.png.*dataset.unlabelled=\[\[61,240,60\]\].*dataset.snap=true"):
        FolderDataset(tmp_path)
    assert FolderDataset(tmp_path, unlabelled=[[61, 240, 60]])[2][1][0, 0] == UNLABELLED
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, snap=True)), MASKS)


def test_unlisted_jpeg_colour_is_rejected(tmp_path):
    write_dataset(
        tmp_path, RGB_MASKS, "masks/p{}.jpg", classes_csv=format_rows("{},{},{},{}").partition("fruit")[0]
    )
    with pytest.raises(InputError, match="leave no name"):
        FolderDataset(tmp_path)


@pytest.mark.parametrize(
    ("directory", "values", "text", "expected"),
    [
        (
            "masks",
            [0, 1, 2, 3],
            "\ufeffa b\r\n\r\n é, ü \r\nc\r\nd\r\n",
            {0: "a b", 1: "é, ü", 2: "c", 3: "d"},
        ),
        ("masks", [0, 5, 9, 9], "a\nb\nc", {0: "a", 5: "b", 9: "c"}),
        ("masks", [0, 1, 3, 3], "a\nb\nc\nd", {0: "a", 1: "b", 2: "c", 3: "d"}),
        ("masks", [1, 1, 3, 3], "a\nb\nc", {1: "a", 2: "b", 3: "c"}),
        ("masks", [0, 1, 2, 2], "unlabelled\nb\nc", {1: "b", 2: "c"}),
        ("masks", [0, 5, 9, 9], "0 a\n9 c\n5 b", {0: "a", 9: "c", 5: "b"}),
        ("masks", [0, 0, 1, 1], "10 cents\n20 cents", {0: "10 cents", 1: "20 cents"}),
        ("masks", [0, 1, 1, 1], "Class\na\nb\nTotal", {0: "a", 1: "b"}),
        ("masks", [0, 5, 5, 5], "value;name;area\n0;a;10\n5;b;20\nTotal;;30", {0: "a", 5: "b"}),
        ("masks", [0, 5, 5, 5], "name,value\na,0\nb,5\nTotal,5", {0: "a", 5: "b"}),
        ("masks", [0, 2, 2, 2], "#Slicer\n0 a 0 0 0 0\n2 b_c 9 9 9 255", {0: "a", 2: "b_c"}),
        (
            "masks",
            [0, 1, 3, 3],
            '####\n# IDX -R-\n 0 0 0 0 0 0 0 "Clear Label"\n 1 255 0 0 0.5 1 1 "a b"\n'
            ' 2 0 255 0 1 1 1 "Label 2"\n 3 255 0 0 1 1 1 "Label 3"',
            {0: "background", 1: "a b", 3: "Label 3"},
        ),
        ("scribbles", [0, 1, 2, 2], "a\nb\nc", {1: "a", 2: "b", 3: "c"}),
        ("scribbles", [0, 1, 2, 2], "Unlabeled\nb\nc", {1: "b", 2: "c"}),
    ],
)
def test_class_list_maps_names_to_values(tmp_path, directory, values, text, expected):
    masks = [np.array(values, np.uint8)[mask] for mask in MASKS]
    legend = FolderDataset(write_dataset(tmp_path, masks, directory + "/p{}.png", classes_txt=text)).legend
    assert dict(zip(legend.values, legend.names, strict=True)) == expected


@pytest.mark.parametrize(
    ("table", "error_pattern"),
    [
        ({"classes_txt": "a\nb\nc"}, "classes.txt leave no name for 3"),
        ({"classes_txt": "a\nb\nb\nc"}, "b more than once"),
        ({"classes_txt": "\n".join(f"c{n}" for n in range(256))}, "256 classes"),
        ({"labelmap_txt": "a:0,0,300::"}, "'300'"),
        ({"labelmap_txt": "a"}, "name:r,g,b"),
        ({"classes_csv": "name,r,g,b\na,0,0"}, "lacks"),
        ({"classes_csv": "name,hue\na,red"}, "needs the columns"),
    ],
)
def test_invalid_class_table_raises_input_error(tmp_path, table, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        FolderDataset(write_dataset(tmp_path, **table))


def test_non_utf8_class_list_error_names_encoding(tmp_path):
    (write_dataset(tmp_path) / "classes.txt").write_text("é\nb\nc\nd", "cp1252")
    with pytest.raises(InputError, match=r"classes\.txt.*UTF-8"):
        FolderDataset(tmp_path)


@pytest.mark.parametrize(
    "content",
    ["image;size in µm\r\n".encode("cp1252"), b"image,runs\np0," + b"1 2 " * 40_000],
    ids=["from Excel", "a long cell"],
)
def test_unrelated_csv_is_ignored(tmp_path, content):
    (write_dataset(tmp_path, classes_txt="\n".join(CLASS_NAMES)) / "samples.csv").write_bytes(content)
    assert FolderDataset(tmp_path).classes == CLASS_NAMES
    for name in "styles.csv", "classes.csv":
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            FolderDataset(tmp_path)


@pytest.mark.parametrize(
    ("merge", "expected_codes", "expected_labels"),
    [
        (False, [5, 0], [1, 0, 0, UNLABELLED, UNLABELLED, UNLABELLED]),
        (True, [1, 0], [1, 0, 0, UNLABELLED, 0, UNLABELLED]),
    ],
)
def test_labels_follow_name_order_after_ignoring_and_merging(merge, expected_codes, expected_labels):
    def name_classes(used_codes):
        return {code: str(code) for code in sorted(used_codes - {9}, reverse=True)}

    codes = dict(zip("abcdef", [0, 5, 5, 7, 9, NO_CLASS_CODE], strict=True))
    names, labels = assign_labels(codes, {7}, merge, name_classes)
    assert list(names) == expected_codes
    assert list(labels.values()) == expected_labels
