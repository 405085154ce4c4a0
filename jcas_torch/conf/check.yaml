defaults:
  - masks@dataset
  - _self_

results: ???  # an output directory of infer.py
points: null  # the number of points in each group; by default 200, or as many as in the last run
seed: null  # the seed of a new sample; by default 0, or that of the last run
window: true  # false: only write checks.csv, and read the answers in it
masks: null  # a directory of reference masks that answer the points, read with the dataset.* options

hydra:
  sweep:
    dir: runs
  help:
    template: |-
      Estimate each class's area, with a 95 % interval, from the true classes of a few random points.

        jcas-check results=segmented                 answer the points in a window, one key for each
        jcas-check results=segmented window=false    fill in checks.csv, then run this again
        jcas-check results=segmented masks=my_masks  take the answers from reference masks
        jcas-check results=segmented points=400      add points, for a narrower interval

      Settings, each changed as key=value:

      $CONFIG
