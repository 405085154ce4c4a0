# The hybrid model, with boosting initialised from a linear probe on pretrained features.
unary:
  kind: boost
  pixels: {}
  backbone: {}
