defaults:
  - /masks@_here_
  - _self_

_target_: jcas_torch.data.folder.load
root: null  # a directory with images/, and masks/ or scribbles/; docs/data.md lists the other layouts
corrections: null  # an output directory of infer.py, whose corrected masks are trained on too
