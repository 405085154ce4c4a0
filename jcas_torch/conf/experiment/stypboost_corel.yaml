# @package _global_
# Tables 2 and 3 of StyP-Boost.
defaults:
  - override /dataset: corel
  - override /model: stypboost

# The defaults of model=stypboost overfit 45 training images. These values scored higher in cross-validation.
model:
  unary:
    words: {location: 0}
    channels: [balls, half_spaces]
    mirror: 64
    booster:
      shrinkage: 0.3
      samples: 3000
    styles:
      betas: [0.1, 0.3]
  # These affinities gain three times as much as `contrast` on the validation images.
  field:
    sites: slic
    pairwise: [colour, lookalikes]
    margin: null
    by_width: false
table:
  _target_: jcas_torch.cli.experiments.stypboost.reproduce_scene_tables
  # The network of the `pretrained` rows. null omits them, and needs no download.
  backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m, patches: 300, stages: 1}
  # Overrides that give the paper's model, for the `published` row.
  # The paper's 100 features per round are rounded to 96, a multiple of 16.
  published:
    unary:
      words: {sift: 0, colour: 0}
      channels: [words]
      mirror: 0
      stride: 3
      booster: {search: exact, features: 96, shrinkage: 1.0, smoothing: 1.0e-9, largest_step: null}
    field: {sites: pixels, pairwise: [contrast]}
output: runs/stypboost_corel
