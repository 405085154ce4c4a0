# @package _global_
# Table 1 of StyP-Boost, on a labelled dataset of road surfaces.
defaults:
  - override /dataset: folder
  - override /model: stypboost

model:
  unary:
    styles:
      kinds: [appearance]
      inference: classifier
table:
  _target_: jcas_torch.cli.experiments.stypboost.reproduce_road_table
  # Overrides that give the paper's model with four styles, for the `published` row.
  published:
    unary:
      words: {sift: 0, colour_hog: 0, colour: 0, location: 0}
      stride: 5
      booster: {search: exact, features: 96, smoothing: 1.0e-9, largest_step: null}
      styles: {counts: [4]}
output: runs/stypboost_cracks
