"""`Segmenter.label_file` on 2D images, and the pairing of predictions with their requests."""

import numpy as np
import pytest

from jcas_torch import InputError, Segmenter
from tests.data.builders import save_image
from tests.scenes import make_labelled_images, make_scene, make_small_segmenter


@pytest.fixture(scope="module")
def model():
    return make_small_segmenter().fit(make_labelled_images(range(4)))


def test_file_labels_match_array_labels(model, tmp_path):
    image = make_scene(7)[0]
    labels = model.label_file(str(save_image(image, tmp_path / "a.png")))
    assert labels.dtype == np.uint8
    np.testing.assert_array_equal(labels, model.predict(image))


def test_label_file_raises_input_errors(model, tmp_path):
    path = save_image(make_scene(7)[0], tmp_path / "a.png")
    with pytest.raises(InputError, match=r"missing\.png: cannot be read"):
        model.label_file(tmp_path / "missing.png")
    with pytest.raises(InputError, match="style: the model knows none"):
        model.label_file(path, "night")
    with pytest.raises(InputError, match="not fitted"):
        Segmenter.preset().label_file(path)


@pytest.mark.usefixtures("three_threads")
def test_prediction_carries_context_of_its_request(model):
    images = [image[:, : 20 + index] for index, (image, _) in enumerate(make_labelled_images(range(8)))]
    requests = (model.prepare_request(image)._replace(context=image.shape[1:]) for image in images)
    predictions = list(model.stream_predictions(requests))
    assert [prediction.context for prediction in predictions] == [image.shape[1:] for image in images]
    assert all(prediction.labels["full"].shape == prediction.context for prediction in predictions)
