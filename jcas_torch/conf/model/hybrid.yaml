# StyP-Boost unaries with the full JCaS random field. It needs no pretrained weights.
unary:
  kind: boost
  pixels: {}
field:
  few_mask_smoothing: 0.3  # These logits are already smooth.
  appearance: true
