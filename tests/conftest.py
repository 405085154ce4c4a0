import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.devices import SIMULATED_DEVICE, SimulatedDeviceMode

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def three_threads():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture(params=["simulated", "cuda"])
def device(request):
    """A non-CPU device: simulated, or CUDA if available."""
    if request.param == "simulated":
        original_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)  # `SimulatedDeviceMode` is thread-local.
        with SimulatedDeviceMode():
            yield SIMULATED_DEVICE
        torch.set_num_threads(original_thread_count)
    elif torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the real datasets, next to the checkout. Skips the test if it is missing."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("no ../shared/data")
    return directory


@pytest.fixture
def few_scene_rounds(monkeypatch):
    """Shorten the scene classifier's training, in tests that do not measure its accuracy."""
    monkeypatch.setattr("jcas_torch.unary.stypboost.styles.scenes.SCENE_BOOSTING_ROUNDS", 32)


@pytest.fixture
def untrained_backbones(monkeypatch):
    """Make timm create networks with seeded random weights, so that nothing is downloaded."""
    import timm

    from jcas_torch.features.backbone import load_network

    create_model = timm.create_model

    def create_untrained_model(name, pretrained=False, weight_init=None, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_untrained_model)
    load_network.cache_clear()
    yield
    load_network.cache_clear()


@pytest.fixture(scope="session")
def dinov2():
    """Download the default backbone's pretrained weights once, or skip the test."""
    import timm

    from jcas_torch.features.backbone import Backbone

    try:
        timm.create_model(Backbone().name, pretrained=True)
    except OSError:
        pytest.skip("DINOv2 cannot be downloaded")


@pytest.fixture(scope="session")
def demo_scenes(tmp_path_factory):
    from jcas_torch.data import demo

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JCAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        return demo.load()
