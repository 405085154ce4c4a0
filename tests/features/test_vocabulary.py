import pytest
import torch

from jcas_torch import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.grid import CellGrid
from jcas_torch.features.visual_words.codebook import Codebook, find_nearest_centres
from jcas_torch.features.visual_words.descriptors import (
    DESCRIPTORS,
    DescriptorInput,
    compute_hog,
    compute_ridge,
)
from jcas_torch.features.visual_words.vocabulary import VisualVocabulary
from jcas_torch.geometry import Tiling
from tests.scenes import make_examples


def test_codebook_assigns_nearest_centres_and_centres_are_cluster_means(generator):
    points = torch.randn(300, 2, generator=generator) / 10 + torch.randint(2, (300, 2), generator=generator)
    codebook = Codebook(4)
    codebook.fit(points, generator)
    words = codebook(points)
    assert torch.equal(words, torch.cdist(points, codebook.centres).argmin(1))
    means = torch.stack([points[words == word].mean(0) for word in range(4)])
    torch.testing.assert_close(codebook.centres, means, atol=0.02, rtol=0)


@pytest.mark.parametrize("point_count", [0, 1, 33, 2100])
@pytest.mark.parametrize(("dimension_count", "centre_count"), [(1, 1), (3, 7), (40, 18)])
def test_nearest_centres_match_for_row_and_column_major_layouts(
    generator, point_count, dimension_count, centre_count
):
    points, centres = (
        torch.randn(n, dimension_count, generator=generator) for n in (point_count, centre_count)
    )
    expected = (points[:, None] - centres).square().sum(2).argmin(1)
    for layout in points, points.T.contiguous().T:
        assert torch.equal(find_nearest_centres(layout, centres), expected)
        assert torch.equal(find_nearest_centres(layout, centres.repeat(2, 1)), expected)


def test_descriptor_length_mismatch_is_rejected():
    with pytest.raises(InputError, match="descriptor length 2 does not match the codebook"):
        find_nearest_centres(torch.zeros(5, 2), torch.zeros(3, 4))


@pytest.mark.parametrize("channel_count", [1, 3, 5])
@pytest.mark.parametrize("stride", [1, 2, 3, 7])
def test_tiled_words_match_untiled_words(generator, channel_count, stride):
    images = torch.rand(2, channel_count, 123, 141, generator=generator)
    data = [
        (image, torch.zeros(image.shape[1:]).long()) for image in (*images, torch.zeros(channel_count, 1, 1))
    ]
    vocabulary = VisualVocabulary(dict.fromkeys(DESCRIPTORS, 8), stride)
    vocabulary.fit(make_examples(data), generator)
    words, other_words = (
        word_map.words for word_map in vocabulary.extract_batch(list(map(ImageFeatures, images)))
    )
    assert words.shape == (len(DESCRIPTORS), *CellGrid(stride).get_shape(123, 141))
    assert all(len(type_words.unique()) > 1 for type_words in words)
    assert (vocabulary(ImageFeatures(images[0], tiling=Tiling(48))).words == words).float().mean() > 0.9995
    assert (vocabulary(ImageFeatures(images[1])).words == other_words).float().mean() > 0.9995


def test_hog_is_orientation_sensitive_and_ridge_is_not():
    line = torch.ones(1, 1, 30, 30)
    line[..., 15:18, :] = 0
    horizontal, vertical = DescriptorInput(line, 3), DescriptorInput(line.mT, 3)
    assert compute_hog(horizontal)[0, :, 5, 5] @ compute_hog(vertical)[0, :, 5, 5] < 1e-9
    torch.testing.assert_close(compute_ridge(horizontal), compute_ridge(vertical).mT, atol=1e-3, rtol=0)
    assert compute_ridge(horizontal)[0, 3, :, 5].argmax() == 5


def test_vectors_of_each_type_are_sampled_equally_from_sampled_examples(generator):
    examples = make_examples([(torch.zeros(1, 4, 5), torch.zeros(4, 5).long())] * 6)

    def compute_vectors(example):
        vectors = torch.cartesian_prod(torch.tensor([example.image_index]), torch.arange(20)).view(4, 5, 2)
        return vectors, vectors[:1, :2]

    plentiful, scarce = examples.sample_vectors(compute_vectors, 3, 12, generator)
    assert plentiful.unique(dim=0)[:, 0].unique(return_counts=True)[1].tolist() == [4, 4, 4]
    assert scarce.shape == (6, 2)
