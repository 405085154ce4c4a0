"""The jcas-check command: it samples points, collects their true classes, and estimates the class areas."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jcas_torch.cli.config import CheckOptions, launch_command
from jcas_torch.cli.console import print_table
from jcas_torch.cli.interrupts import guard_imports, handle_interrupt
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.errors import InputError
from jcas_torch.point_check.answer_table import CHECKS_FILE
from jcas_torch.point_check.session import ESTIMATES_FILE, CheckSession, GroupEstimate
from jcas_torch.utils.filesystem import format_count
from jcas_torch.utils.optional_imports import require_display, require_extra


@handle_interrupt()
def main() -> None:
    launch_command("check", run_check)


def run_check(config: dict[str, Any]) -> None:
    options = CheckOptions.from_mapping(config)
    session = CheckSession(options.results, options.points, options.seed)
    if options.seed not in (None, session.design.seed):
        print(f"The sample keeps its seed, {session.design.seed}. For a new one, move {CHECKS_FILE} away.")
    if options.masks:
        _answer_from_masks(session, options.masks, MaskOptions.from_mapping(options.dataset))
    elif options.window and session.get_unanswered_points():
        require_display("jcas-check", "set window=false and fill in checks.csv")
        with guard_imports(), require_extra("napari", "the window of jcas-check"):
            from jcas_torch.point_check.window import run_window
        run_window(session)
    groups = session.write_estimates()
    for group in groups:
        _print_estimates(group, session.classes)
    if any(group.estimates for group in groups):
        print(f"Wrote the estimates to {options.results / ESTIMATES_FILE}.")
    if unanswered_count := len(session.get_unanswered_points()):
        print(
            f"Unanswered: {unanswered_count} of {format_count(len(session.points), 'point')}. "
            f"Answer in the window, or fill in the column `class` of {session.checks_path}, "
            "save it as CSV, and run jcas-check again."
        )


def _answer_from_masks(session: CheckSession, mask_directory: Path, mask_options: MaskOptions) -> None:
    """Answer the unanswered points from the masks. Existing answers are kept."""
    with guard_imports():  # It imports torch, which only the masks and the window need.
        from jcas_torch.point_check.reference_masks import read_reference_answers
    answers, notes = read_reference_answers(session, mask_directory, mask_options)
    if not answers:
        raise InputError(
            f"{mask_directory}: no sampled point is in an image with a full mask; give each mask the name of "
            "its image, and note that scribbles cannot answer points"
        )
    for note in notes:
        print(note)
    if conflict_count := sum(
        session.get_answer(point) not in (None, answer) for point, answer in answers.items()
    ):
        print(f"Kept {format_count(conflict_count, 'answer')} in {CHECKS_FILE} that the masks contradict.")
    session.save_answers(
        {point: answer for point, answer in answers.items() if session.get_answer(point) is None}
    )


def _print_estimates(group: GroupEstimate, classes: Sequence[str]) -> None:
    if not group.estimates:
        return
    rows = (
        [name, *(f"{100 * values[label]:.2f}" for values in (*group.estimates, group.mask_fractions))]
        for label, name in enumerate(classes)
    )
    print(f"Group {group.name!r}, from {format_count(group.answered_count, 'point')}, with 95 % intervals:")
    print_table(["class", "% of area", "lower", "upper", "% in the masks"], rows)
    if group.skipped_count:
        print(f"The intervals allow any class for {format_count(group.skipped_count, 'skipped point')}.")
