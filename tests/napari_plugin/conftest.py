import pytest

from tests.data.builders import save_image
from tests.scenes import make_scene

IMAGE_SIZE = 96, 120


@pytest.fixture
def root(tmp_path):
    """A dataset directory with three unlabelled images."""
    for seed, name in enumerate("abc"):
        save_image(make_scene(seed, size=IMAGE_SIZE)[0], tmp_path / "data/images" / f"{name}.png")
    return tmp_path / "data"
