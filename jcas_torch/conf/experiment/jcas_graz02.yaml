# @package _global_
# Table 1 of JCaS.
defaults:
  - override /dataset: graz02
  - override /model: jcas

model:
  field:
    separate: true
table:
  _target_: jcas_torch.cli.experiments.jcas.reproduce_table
output: runs/jcas_graz02
