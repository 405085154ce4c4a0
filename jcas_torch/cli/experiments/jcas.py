"""Table 1 of JCaS: the gain from top-down potentials, trained separately or jointly with the field."""

from jcas_torch.cli.console import print_table
from jcas_torch.cli.train.command import train_and_score
from jcas_torch.cli.train.run import TrainingRun

STAGES_BY_ROW = {"unary": "unary", "bottom_up": "bottom_up", "separate": "separate", "joint": "full"}
"""Maps each table row to the stage that it scores."""


PUBLISHED_OVERRIDES = {
    "unary": {"colour": 0, "hops": [4], "stride": 1, "prior": 0},
    "field": {"by_area": False, "separate": False, "learner": {"kind": "cutting_plane"}},
}
"""The overrides that turn `model=jcas` into the paper's model."""

PUBLISHED_STAGES_BY_ROW = {"published_bottom_up": "bottom_up", "published": "full"}


def reproduce_table(run: TrainingRun) -> None:
    *_, default_scores = train_and_score(run, list(STAGES_BY_ROW.values())).values()
    with run.time_stage("published"):
        published_scores = run.evaluate_overrides(
            PUBLISHED_OVERRIDES, list(PUBLISHED_STAGES_BY_ROW.values())
        ).compute_scores()
    rows = {row: default_scores[stage] for row, stage in STAGES_BY_ROW.items()}
    rows |= {row: published_scores[stage] for row, stage in PUBLISHED_STAGES_BY_ROW.items()}
    class_names = run.splits.legend.names
    run.write_json("table.json", rows)
    print_table(
        ["JCaS result", *class_names, "mean"],
        (
            [row, *(row_scores["iou"].get(name, "-") for name in class_names), row_scores["miou"]]
            for row, row_scores in rows.items()
        ),
    )
