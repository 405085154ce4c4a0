"""jcas-check, from an output directory of infer.py to estimates.csv."""

import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tifffile

from jcas_torch import UNLABELLED
from jcas_torch.data.results.reader import read_results
from jcas_torch.io.limits import use_limits
from jcas_torch.point_check.rendering import VIEW_SIZE_PIXELS, ImageViewer
from jcas_torch.point_check.session import CheckSession
from tests.cli.commands import assert_input_error, assert_success, run_command, run_infer_command
from tests.cli.test_output_directory import convert_to_released_layout
from tests.data.builders import save_image
from tests.large import IMAGE, MASK, SMALL_LIMITS
from tests.maps import GRID_TRANSFORM, save_geotiff
from tests.scenes import CLASS_COLOURS, make_scene, make_scribbles
from tests.volumes import make_volume, save_ome, save_plain_tiff

CLASS_NAMES = ["lawn", "brick", "pond"]

TRUE_MASKS = {f"{name}.png": np.roll(make_scene(seed)[1], 2, 0) for seed, name in enumerate("abc")}
for true_mask in TRUE_MASKS.values():
    true_mask[-12:] = 2  # The predictions therefore underestimate the pond.


@pytest.fixture(scope="module")
def project_template(run_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("check")
    for seed, (name, mask) in enumerate(TRUE_MASKS.items()):
        save_image(make_scene(seed)[0], root / "photos" / name)
        save_image(mask, root / "reference" / name)
    assert_success(run_infer_command(run_directory, root / "photos", root / "out"))
    return root


@pytest.fixture
def project(project_template, tmp_path):
    """Copies photos/, their reference/ masks and their results in out/ to the working directory."""
    return shutil.copytree(project_template, tmp_path, dirs_exist_ok=True)


def run_check(*arguments):
    return run_command("check", "results=out", "window=false", *arguments)


def read_rows(name):
    with open(f"out/{name}", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def format_rows(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save_checks(project, rows):
    (project / "out/checks.csv").write_text(format_rows(rows), newline="")


def answer_rows(rows):
    return [
        row | {"class": CLASS_NAMES[TRUE_MASKS[row["image"]][int(row["row"]), int(row["column"])]]}
        for row in rows
    ]


def assert_intervals_cover(masks, group=".", max_width=0.3):
    rows = [row for row in read_rows("estimates.csv") if row["group"] == group]
    labels = np.concatenate([mask[mask != UNLABELLED] for mask in masks])
    assert [row["class"] for row in rows] == CLASS_NAMES
    assert sum(float(row["fraction"]) for row in rows) == pytest.approx(1, abs=1e-5)
    for label, row in enumerate(rows):
        assert float(row["lower"]) <= np.mean(labels == label) <= float(row["upper"])
        assert float(row["upper"]) - float(row["lower"]) < max_width
    return rows


def test_spreadsheet_and_masks_give_the_same_corrected_estimates(project):
    assert "Unanswered: 200 of 200" in assert_success(run_check())
    rows = read_rows("checks.csv")
    assert list(rows[0]) == ["point", "image", "row", "column", "x", "y", "class"]
    assert not (project / "out/estimates.csv").exists()
    save_checks(project, answer_rows(rows))
    assert_success(run_check())
    estimates = assert_intervals_cover(TRUE_MASKS.values())
    assert float(estimates[2]["mask_fraction"]) < float(estimates[2]["lower"])
    assert {row["point_count"] for row in estimates} == {"200"}
    (project / "out/checks.csv").unlink()
    assert_success(run_check("masks=reference"))
    assert read_rows("checks.csv") == answer_rows(rows)
    assert read_rows("estimates.csv") == estimates
    (project / "out/checks.csv").unlink()
    assert_success(run_check("seed=1"))
    assert read_rows("checks.csv") != rows
    assert {row["fraction"] for row in read_rows("estimates.csv")} == {""}


def test_estimates_from_spreadsheet_do_not_import_torch(project):
    assert_success(run_check())
    save_checks(project, answer_rows(read_rows("checks.csv")))
    script = "import sys, jcas_torch.cli.main as main; main.launch_check(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, f"results={project / 'out'}"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert_intervals_cover(TRUE_MASKS.values())


@pytest.mark.parametrize("delimiter", ",;\t")
def test_reformatted_spreadsheet_is_read_and_keeps_its_notes(project, delimiter):
    assert_success(run_check("points=30", "masks=reference"))
    rows, expected = read_rows("checks.csv"), read_rows("estimates.csv")
    edited_rows = [
        {"Note": f"é, {row['point']}", "Class ": f" {row['class'].upper()}", "Point": f"{row['point']},0"}
        | {"row": f"{row['row']}.00", "column": row["column"]}
        for row in reversed(rows)
    ]
    text = f"My checks\r\n\r\n{format_rows(edited_rows, delimiter=delimiter)}{delimiter * 4}\r\n"
    (project / "out/checks.csv").write_text(text, "utf-8-sig", newline="")
    assert_success(run_check())
    assert read_rows("estimates.csv") == expected
    assert_success(run_check("points=40"))
    title, header, *lines = (project / "out/checks.csv").read_text("utf-8-sig").splitlines()
    assert (title, header, len(lines)) == ("My checks", "Note,Class,Point,row,column,image,x,y", 40)
    assert lines[0].startswith('"é, 30"')


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class": "bricks"}, "point 1 is 'bricks'; expected one of the names lawn, brick, pond"),
        ({"class": "1"}, "expected one of the names"),
        ({"row": "999"}, "no point '1' at row '999'"),
        ({"class": "(outside)"}, "two rows with different classes"),
    ],
)
def test_invalid_row_is_reported_and_nothing_is_overwritten(project, changes, message):
    assert_success(run_check("points=20", "masks=reference"))
    rows = read_rows("checks.csv")
    save_checks(project, rows := [*rows, rows[0] | changes])
    assert message in assert_input_error(run_check("points=30"))
    assert read_rows("checks.csv") == rows


def test_invalid_results_design_or_display_is_reported(project, monkeypatch):
    assert "contains no results" in assert_input_error(run_check("results=photos"))
    save_image(np.zeros((16, 20), np.uint8), project / "out/masks/a.png")
    assert "the mask is 20×16, but its image is 40×32" in assert_input_error(run_check())
    (project / "out/masks/a.png").unlink()
    monkeypatch.setattr(sys, "platform", "linux")
    for name in "DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM":
        monkeypatch.delenv(name, raising=False)
    assert "set window=false" in assert_input_error(run_check("window=true"))
    assert "can grow to 2000" in assert_input_error(run_check("points=2001"))
    assert "Unanswered: 200 of" in assert_success(run_check())
    (project / "out/.jcas-check").write_text("{")
    assert "is damaged" in assert_input_error(run_check())
    (project / "out/.jcas-check").unlink()
    assert "is missing" in assert_input_error(run_check())


def test_added_points_continue_the_sample_after_a_mask_is_corrected(project):
    assert_success(run_check("points=50", "masks=reference"))
    first_rows, first_estimates = read_rows("checks.csv"), read_rows("estimates.csv")
    expected_points = [
        point.position for point in CheckSession(shutil.copytree("out", project / "copy"), 300).points
    ]
    read_results("out").results[0].write_labels(np.full((32, 40), 2, np.uint8))
    assert "keeps its seed" in assert_success(run_check("points=300", "seed=5"))
    assert read_rows("checks.csv")[:50] == first_rows
    assert [point.position for point in CheckSession(project / "out").points] == expected_points
    for before, after in zip(first_estimates, read_rows("estimates.csv"), strict=True):
        assert before["mask_fraction"] != after["mask_fraction"]
        assert before == after | {"mask_fraction": before["mask_fraction"]}
    assert_success(run_check("masks=reference"))
    assert_intervals_cover(TRUE_MASKS.values(), max_width=0.15)


def test_selectively_skipped_points_widen_the_interval(project):
    assert_success(run_check())
    rows = answer_rows(read_rows("checks.csv"))
    save_checks(project, [row | {"class": ""} if row["class"] == "pond" else row for row in rows])
    assert "skipped points" in assert_success(run_check())
    assert_intervals_cover(TRUE_MASKS.values(), max_width=0.7)


def test_groups_and_added_replaced_or_removed_images(project, run_directory):
    assert_success(run_check("points=100", "masks=reference"))
    masks = {"b.png": TRUE_MASKS["b.png"], "c.png": np.ones((32, 40), np.uint8)}
    for directory in "photos", "out/masks":
        (project / directory / "a.png").unlink()
    for seed, name in enumerate(["c.png", "d.png", "day 2/e.png"], 10):
        image, mask = make_scene(seed)
        save_image(image, project / "photos" / name)
        save_image(masks.setdefault(name, mask), project / "reference" / name)
    assert_success(run_infer_command(run_directory, "photos", "out"))
    assert_success(run_check("masks=reference"))
    assert assert_intervals_cover([masks.pop("day 2/e.png")], "day 2")[0]["point_count"] == "100"
    assert int(assert_intervals_cover(masks.values())[0]["point_count"]) in range(95, 110)


def test_answers_follow_renamed_and_regrouped_images(project, run_directory):
    assert_success(run_check("points=100", "masks=reference"))
    rows, expected = read_rows("checks.csv"), read_rows("estimates.csv")
    (project / "photos/a.png").rename(project / "photos/=z.png")
    assert_success(run_infer_command(run_directory, "photos", "out"))
    assert "Unanswered" not in assert_success(run_check())
    assert read_rows("estimates.csv") == expected
    assert read_rows("checks.csv") == [row | {"image": row["image"].replace("a.", "'=z.")} for row in rows]
    os.renames(project / "photos/=z.png", project / "photos/day 2/a.png")
    assert_success(run_infer_command(run_directory, "photos", "out"))
    assert "Unanswered: 100 of 200" in assert_success(run_check())
    (moved_row, *_) = assert_intervals_cover([TRUE_MASKS["a.png"]], "day 2", max_width=0.7)
    assert int(moved_row["point_count"]) == sum(row["image"] == "a.png" for row in rows)
    assert_intervals_cover([TRUE_MASKS["b.png"], TRUE_MASKS["c.png"]], max_width=0.5)


def test_released_directory_with_unpredicted_class_has_correct_mask_fractions(run_directory, tmp_path):
    mask = np.where(np.arange(40) < 10, 0, np.full((32, 1), 2))
    save_image(CLASS_COLOURS[mask].astype(np.uint8), tmp_path / "photos/a.png")
    assert_success(run_infer_command(run_directory, "photos", "out"))
    expected = CheckSession(tmp_path / "out", 10).write_estimates()[0].mask_fractions
    convert_to_released_layout(tmp_path / "out")
    session = CheckSession(tmp_path / "out")
    assert session.classes == ("lawn", "pond")
    assert session.write_estimates()[0].mask_fractions.tolist() == expected[[0, 2]].tolist()


def test_map_coordinates_are_those_of_the_image_if_its_mask_has_none(run_directory, tmp_path):
    save_geotiff(CLASS_COLOURS[MASK[:32]].astype(np.uint8), tmp_path / "photos/a.tif")
    assert_success(run_infer_command(run_directory, "photos", "out", "mask_format=png"))
    assert_success(run_check("points=10"))
    row = read_rows("checks.csv")[0]
    expected = GRID_TRANSFORM @ (int(row["column"]) + 0.5, int(row["row"]) + 0.5)
    assert (float(row["x"]), float(row["y"])) == expected


def test_mask_stack_answers_although_some_images_have_no_point(run_directory, tmp_path):
    scenes = [make_scene(seed) for seed in range(6)]
    for index, (image, _) in enumerate(scenes):
        save_image(image, tmp_path / f"photos/{index}.png")
    save_plain_tiff(np.stack([mask for _, mask in scenes]), tmp_path / "reference/stack.tif")
    assert_success(run_infer_command(run_directory, "photos", "out"))
    assert_success(run_check("points=5", "masks=reference"))
    rows = read_rows("checks.csv")
    assert len(rows) == 5
    for row in rows:
        mask = scenes[int(row["image"][0])][1]
        assert row["class"] == CLASS_NAMES[mask[int(row["row"]), int(row["column"])]]


def test_unlabelled_reference_pixels_are_outside_and_scribbles_answer_nothing(project):
    masks = [np.where(np.arange(40) < 20, mask, UNLABELLED).astype(np.uint8) for mask in TRUE_MASKS.values()]
    for name, mask in zip(TRUE_MASKS, masks, strict=True):
        save_image(mask, project / "reference" / name)
        save_image(make_scribbles(TRUE_MASKS[name]) * (np.arange(40) % 2 == 0), project / "scribbles" / name)
    assert "no sampled point" in assert_input_error(run_check("masks=scribbles"))
    assert_success(run_check("masks=reference"))
    assert_intervals_cover(masks)
    assert all((row["class"] == "(outside)") == (int(row["column"]) >= 20) for row in read_rows("checks.csv"))


@pytest.mark.parametrize("kind", ["photo", "stack", "map", "slide"])
def test_points_of_each_kind_of_input_are_answered_and_shown(run_directory, tmp_path, kind):
    mask = make_volume(0)[1] if kind == "stack" else MASK if kind == "slide" else MASK[:32]
    image, path = CLASS_COLOURS[mask].astype(np.uint8), tmp_path / "photos/a.tif"
    save_plain_tiff(mask, tmp_path / "reference/a.tif")
    if kind == "stack":
        save_ome(image, path, "ZYXS")
    elif kind == "photo":
        save_image(image, path.with_suffix(".png"))
    elif kind == "map":
        image[:, :10] = 0
        mask = np.where(np.arange(mask.shape[1]) < 10, UNLABELLED, mask)
        save_geotiff(image, path, nodata=0)
    else:
        path.parent.mkdir()
        tifffile.imwrite(path, IMAGE // 8 + image, tile=(32, 32))
        tifffile.imwrite(tmp_path / "reference/a.tif", mask, tile=(32, 32))
    with use_limits(SMALL_LIMITS):
        assert_success(run_infer_command(run_directory, "photos", "out"))
        assert_success(run_check("masks=reference", "points=60"))
        assert_intervals_cover([mask], max_width=0.4)
        viewer = ImageViewer(read_results("out").results[0])
        for row in read_rows("checks.csv"):
            index = [int(row[name]) for name in ("slice", "row", "column") if name in row]
            assert row["class"] == CLASS_NAMES[mask[tuple(index)]]
            expected_xy = (
                GRID_TRANSFORM @ (index[1] + 0.5, index[0] + 0.5) if kind == "map" else (index[-1], index[-2])
            )
            assert (float(row["x"]), float(row["y"])) == expected_xy
            view = viewer.render_view(*[0, *index][-3:], radius=6)
            assert np.argmax(view.getpixel((VIEW_SIZE_PIXELS // 2,) * 2)) == (1, 0, 2)[mask[tuple(index)]]


class TestWindow:
    @pytest.fixture(autouse=True)
    def application(self, project):
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            pytest.skip("needs a display")
        from qtpy.QtWidgets import QApplication

        return QApplication.instance() or QApplication([])

    @staticmethod
    def get_true_key(window):
        _, position, result = window.session.points[window.point_index]
        return str(TRUE_MASKS[result.image_name][position.row, position.column] + 1)

    def test_command_saves_each_key_press_and_resumes(self, application):
        from qtpy.QtCore import Qt
        from qtpy.QtTest import QTest

        from jcas_torch.point_check.window import CheckWindow

        def run_with_keys(press_keys):
            def find_window_and_press_keys():
                (window,) = (
                    widget
                    for widget in application.topLevelWidgets()
                    if isinstance(widget, CheckWindow) and widget.isVisible()
                )
                press_keys(window)
                assert not window.isVisible()

            with patch.object(type(application), "exec", staticmethod(find_window_and_press_keys)):
                return assert_success(run_check("window=true", "points=20"))

        def answer_three_points(window):
            QTest.keyClicks(window, "-x?")
            assert [row["class"] for row in read_rows("checks.csv")[:3]] == ["(outside)", "(unsure)", ""]
            for _ in range(3):
                QTest.keyClick(window, Qt.Key.Key_Backspace)
            assert "Point 1 of 20" in window.status_label.text()
            assert "You answered (outside)" in window.status_label.text()
            QTest.keyClicks(window, self.get_true_key(window))
            QTest.keyClick(window, Qt.Key.Key_Backspace)
            for _ in range(2):
                QTest.keyClicks(window, self.get_true_key(window))
            QTest.keyClick(window, Qt.Key.Key_Escape)

        def answer_remaining_points(window):
            for _ in range(17):
                QTest.keyClicks(window, self.get_true_key(window))

        assert "Unanswered: 17 of 20" in run_with_keys(answer_three_points)
        assert "from 20 points" in run_with_keys(answer_remaining_points)
        assert read_rows("checks.csv") == answer_rows(read_rows("checks.csv"))
        assert_intervals_cover(TRUE_MASKS.values(), max_width=0.7)

    def test_view_hides_prediction_and_failed_or_repeated_keys_do_not_advance(self, project, application):
        from qtpy.QtCore import QEvent, Qt
        from qtpy.QtGui import QKeyEvent
        from qtpy.QtTest import QTest

        from jcas_torch.point_check.window import CheckWindow

        screenshot = CheckWindow(CheckSession(project / "out")).grab().toImage()
        for result in read_results("out").results:
            result.write_labels(np.zeros((32, 40), np.uint8))
        window = CheckWindow(CheckSession(project / "out"))
        assert window.grab().toImage() == screenshot
        for key, inverse_key in (Qt.Key.Key_Up, Qt.Key.Key_Down), (Qt.Key.Key_PageUp, Qt.Key.Key_PageDown):
            QTest.keyClick(window, key)
            assert window.grab().toImage() != screenshot
            QTest.keyClick(window, inverse_key)
            assert window.grab().toImage() == screenshot
        held_key = QKeyEvent(QEvent.Type.KeyPress, Qt.Key.Key_1, Qt.KeyboardModifier.NoModifier, "1", True)
        application.sendEvent(window, held_key)
        with patch("os.fsync", side_effect=OSError(28, "No space left on device")):
            QTest.keyClicks(window, "1")
        assert "not saved" in window.error_label.text()
        assert len(window.session.get_unanswered_points()) == 200
        shutil.rmtree(project / "photos")
        window = CheckWindow(window.session)
        QTest.keyClicks(window, "1")
        assert "was moved or modified" in window.error_label.text()
        assert {row["class"] for row in read_rows("checks.csv")} == {""}
