# JCaS (Singaraju and Vidal, 2011), over the superpixel SVMs of Fulkerson et al.
# docs/jcas.md lists the differences from the paper.
relative: false
unary:
  kind: svm
field:
  sites: quickshift
  margin: null
  pairwise: [luv]
  by_width: false
  top_down: histograms
  points: sparse
  validate_strengths: false
