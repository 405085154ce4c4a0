# StyP-Boost (Warrell, Prince and Torr, 2010): the cascade over scene styles, with a pixel CRF.
relative: false
unary:
  kind: boost
  words: {texton: 192, ridge: 0}
  channels: [words]
  mirror: 0
  validation: split
  booster:
    rounds: 5000
    loss: exponential
    shrinkage: 1.0
    balance: 0.0
  styles:
    kinds: [scenes]
    counts: [1, 2, 3, 4]
    betas: [0.0, 0.1, 0.3]
    keep: all
    inference: cascade
field:
  sites: pixels
  pairwise: [contrast]
  top_down: null
