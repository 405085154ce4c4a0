import pytest

from jcas_torch import FolderDataset, InputError
from jcas_torch.data.style_table import MAX_STYLES, read_styles
from tests.data.builders import MASKS, write_dataset

STEMS = ["day/a", "day/b", "night/b", "café"]
EXPECTED_STYLES = {"day/a": "phone", "night/b": "drone, old", "café": "phone"}


def write_and_read_styles(tmp_path, text):
    (path := tmp_path / "styles.csv").write_bytes(text.encode())
    return read_styles(path, STEMS)


@pytest.mark.parametrize(
    "text",
    [
        'image,style\nday/a,phone\nnight/b,"drone, old"\ncafé,phone\n',
        'day/a,phone\nnight/b,"drone, old"\ncafé,phone',
        "\ufeffImage;Style\r\n a.JPG ; phone \r\n;\r\n"
        "images\\night\\b.png;drone, old\r\ncafe\u0301;phone\r\n",
        "Survey\n\nstyle\tsite\timage\nphone\t1\ta\ndrone, old\t\tnight/b\n"
        "phone\t2\tcafé\n\t3\tday/b\nx\t4\tgone",
    ],
)
def test_csv_dialects_give_same_styles(tmp_path, text):
    assert write_and_read_styles(tmp_path, text) == EXPECTED_STYLES


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ("b,phone", "could be day/b, night/b"),
        ("a,phone\nday/a,drone", "both 'phone' and 'drone'"),
        ("a,phone\ncafé,Phone", "both 'phone' and 'Phone'"),
        ("a,phone,2024", "two columns"),
        ("", "two columns"),
    ],
)
def test_ambiguous_csv_is_rejected(tmp_path, text, error_pattern):
    with pytest.raises(InputError, match=rf"styles\.csv: .*{error_pattern}"):
        write_and_read_styles(tmp_path, text)


def test_only_training_images_require_style(tmp_path):
    write_dataset(tmp_path, styles_csv="p0,x\np1,y\np2,x")
    with pytest.raises(InputError, match="p3 have none"):
        FolderDataset(tmp_path)
    write_dataset(tmp_path, test_txt="p3")
    assert FolderDataset(tmp_path).styles == ["x", "y", "x", None]


def test_training_style_count_is_limited(tmp_path):
    for index in range(MAX_STYLES + 1):
        write_dataset(tmp_path, MASKS[:1], f"masks/p{index}.png", f"images/p{index}.png")
    write_dataset(tmp_path, [], styles_csv="\n".join(f"p{index},s{index}" for index in range(MAX_STYLES + 1)))
    with pytest.raises(InputError, match=f"has {MAX_STYLES + 1} styles"):
        FolderDataset(tmp_path)
    write_dataset(tmp_path, [], test_txt="p0")
    assert len(FolderDataset(tmp_path, "train")) == MAX_STYLES
