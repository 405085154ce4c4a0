import csv
import io

import pytest
import torch
from torch.nn import functional as F

from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.inference.confidence import ConfidenceAccumulator
from jcas_torch.metrics import compute_iou
from jcas_torch.reporting.csv_files import format_novelty_note, write_summary

LABELS = torch.tensor([[2, 2], [2, 0]])


def make_summary(image, *probabilities):
    """Summarise `LABELS`, whose four pixels have the given `probabilities` for their labels."""
    label_probabilities = torch.tensor(probabilities).view(2, 2)
    other_probabilities = 1 - label_probabilities
    maps = [
        label_probabilities.where(label == LABELS, other_probabilities * (label != 1)) for label in range(3)
    ]
    return summarise_probabilities(image, torch.stack(maps), LABELS)


def summarise_probabilities(image, probabilities, labels):
    accumulator = ConfidenceAccumulator(len(probabilities), probabilities.device)
    accumulator.add_tile(probabilities, labels, None)
    return ImageSummary.from_labels(image, labels, accumulator.compute_confidence())


@pytest.fixture
def csv_serializer(tmp_path):
    def serialize_summaries(summaries, classes):
        write_summary(path := tmp_path / "summary.csv", summaries, classes)
        return path.read_bytes()

    return serialize_summaries


def parse_rows(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_rows_are_sorted_by_quality_then_class_area(csv_serializer):
    summaries = [make_summary("sure", 1.0, 1.0, 1.0, 1.0), make_summary("unsure", 0.5, 0.75, 1.0, 0.25)]
    header, *body = parse_rows(csv_serializer(summaries, "abc"))
    assert header[:7] == ["image", "class", "pixels", "share", "confidence", "uncertainty", "novelty"]
    assert [[*row[:2], *map(float, row[2:6])] for row in body] == [
        ["unsure", "c", 3, 0.75, 0.75, 0.375],
        ["unsure", "a", 1, 0.25, 0.25, 0.375],
        ["sure", "c", 3, 0.75, 1, 0],
        ["sure", "a", 1, 0.25, 1, 0],
    ]


def test_uncertain_small_class_outranks_lower_mean_confidence(csv_serializer):
    labels = (torch.arange(100) < 2).long()[None]
    foreground_probabilities = {"sure": torch.where(labels == 1, 1.0, 0.012), "unsure": 0.5 * labels}
    summaries = [
        summarise_probabilities(name, torch.stack([1 - probabilities, probabilities]), labels)
        for name, probabilities in foreground_probabilities.items()
    ]
    assert summaries[0].uncertainty > summaries[1].uncertainty
    assert [row[0] for row in parse_rows(csv_serializer(summaries, "ab"))[1::2]] == ["unsure", "sure"]


def test_merged_tiles_match_soft_confusion_matrix_of_whole_image():
    probabilities = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0)).mul(2).softmax(0)
    labels = probabilities[:3].argmax(0)
    labels[0] = 0
    summary = ImageSummary.merge_summaries(
        [
            summarise_probabilities("", probabilities[:, rows], labels[rows])
            for rows in (slice(1), slice(1, 6))
        ]
    )
    matrix = torch.stack([probabilities[:, labels == label].sum(1) for label in range(4)], 1)
    assert summary.expected_miou == pytest.approx(compute_iou(matrix)[:3].mean().item() / 100)
    perturbed_labels = (probabilities.log() - F.one_hot(labels, 4).permute(2, 0, 1)).argmax(0)
    retained_fractions = [(perturbed_labels[labels == label] == label).float().mean() for label in range(3)]
    assert summary.stability == pytest.approx(sum(retained_fractions).item() / 3)


def test_summaries_of_older_manifests_sort_by_uncertainty(csv_serializer):
    summaries = [ImageSummary("sure", {0: 4}, {0: 4}), ImageSummary("unsure", {0: 4}, {0: 3})]
    rows = parse_rows(csv_serializer(summaries, "a"))[1:]
    assert [[row[0], *row[7:9]] for row in rows] == [["unsure", "", ""], ["sure", "", ""]]


def test_novel_images_sort_first_and_are_counted(csv_serializer):
    confident, uncertain = make_summary("", 1.0, 1.0, 1.0, 1.0), make_summary("", 0.5, 0.5, 0.5, 0.5)
    cases = [
        ("usual", confident, 0.9),
        ("unsure", uncertain, 0.2),
        ("odd", uncertain, 1.1),
        ("alien", confident, 7),
    ]
    summaries = [summary._replace(image=name, novelty=novelty) for name, summary, novelty in cases]
    actual = [(row[0], float(row[6])) for row in parse_rows(csv_serializer(summaries, "abc"))[1::2]]
    assert actual == [("alien", 7), ("odd", 1.1), ("unsure", 0.2), ("usual", 0.9)]
    assert format_novelty_note(summaries).startswith(
        "2 of 4 images are unlike the training images: alien, odd"
    )
    assert format_novelty_note(summaries[:2]) == "0 of 2 images are unlike the training images."


def test_missing_novelty_is_reported_as_unknown(csv_serializer):
    summaries = [make_summary("a", 1.0, 1.0, 1.0, 1.0)]
    assert parse_rows(csv_serializer(summaries, "abc"))[1][6] == ""
    assert "cannot tell" in format_novelty_note(summaries)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("=1+1", "'"), ("+1", "'"), ("-1", "'"), ("\t@A1", "'"), ('a,"b"\n=c', ""), ("é", "")],
)
def test_names_are_escaped_and_non_ascii_adds_bom(csv_serializer, name, prefix):
    content = csv_serializer([make_summary(name, 1.0, 1.0, 1.0, 1.0)], ["a", "b", name])
    assert parse_rows(content)[1][:2] == [prefix + name] * 2
    assert content.startswith("\ufeff".encode()) != name.isascii()
