defaults:
  # The defaults of the selected model and learner, so that the command line can override any of them.
  - optional settings/model@model: ${model}
  - optional settings/learner@learner: ${learner}
  - dataset: demo
  - model: hybrid
  - learner: subgradient
  - common
  - _self_
  - experiment: null

seed: 0
output: runs/${hydra:runtime.choices.dataset}-${hydra:runtime.choices.model}
overwrite: false  # true: replace a model in `output` that was trained with other data or settings

hydra:
  help:
    header: |-
      Train a segmentation model.

        train.py                                         the built-in demo scenes
        train.py dataset=folder dataset.root=my_data     your own images/ and masks/
        train.py dataset=graz02 model=jcas output=DIR    a published dataset and model
        train.py experiment=jcas_graz02                  a paper's whole table
        train.py model.memory=4                          train within 4 GiB
        train.py --multirun seed=0,1,2                   a sweep
