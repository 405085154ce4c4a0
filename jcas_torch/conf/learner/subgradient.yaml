kind: subgradient
