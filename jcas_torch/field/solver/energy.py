"""The canonical energy that every potential reduces to, stored as NumPy arrays.

    E(x) = Σ_i unary[x_i, i]
         + Σ_{i~j} affinity_ij · [x_i ≠ x_j]
         + Σ_g Σ_{k ∈ g} Σ_l slopes[k, l] · min(count[g, l], knots[k])

where count[g, l] is the total mass in group g of the sites labelled l. The last line is JCaS eq. 12.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jcas_torch.errors import InputError
from jcas_torch.runtime.jit import compile_kernel


class CsrMatrix(NamedTuple):
    """A compressed sparse row matrix that Numba functions can read."""

    row_offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: sparse.sparray | np.ndarray) -> "CsrMatrix":
        csr = sparse.csr_array(matrix)
        return cls(csr.indptr.astype(np.uint32), csr.indices.astype(np.uint32), csr.data.astype(np.float32))

    def find_cut_entries(self, labels: np.ndarray) -> np.ndarray:
        """Return a mask of the entries of a square matrix whose row and column have different `labels`."""
        return labels.repeat(np.diff(self.row_offsets)) != labels.take(self.columns)


class Energy(NamedTuple):
    """An energy over N sites, L labels, G groups and K knots."""

    unary: np.ndarray
    """L×N. An infinite cost excludes the label."""
    neighbours: CsrMatrix
    """N×N affinities, symmetric."""
    members: CsrMatrix
    """N×G masses."""
    knot_offsets: np.ndarray
    """G + 1 offsets: the index of each group's first knot."""
    knots: np.ndarray
    slopes: np.ndarray
    """K×L."""

    def compute_value(self, labels: np.ndarray) -> float:
        """Evaluate E at the N `labels`."""
        counts = sum_group_masses(self.members, labels, len(self.knot_offsets) - 1, len(self.unary))
        clipped_counts = np.minimum(counts.repeat(np.diff(self.knot_offsets), axis=0), self.knots[:, None])
        unary = self.unary[labels, np.arange(len(labels))].sum()
        pairwise = self.neighbours.values[self.neighbours.find_cut_entries(labels)].sum(dtype=float) / 2
        return float(unary + pairwise + (self.slopes * clipped_counts).sum())

    def check_terms(self) -> None:
        """Raise `InputError` if a move would be non-submodular: maxflow would silently return a wrong cut."""
        for values in (self.neighbours.values, self.members.values, self.slopes):
            if values.size and not 0 <= values.min() <= values.max() < np.inf:
                raise InputError("weights: a potential is negative, infinite or NaN")
        if not np.isfinite(self.unary.min(0)).all():
            raise InputError("logits: a site has a NaN cost, or all of its labels are excluded")


@compile_kernel
def sum_group_masses(members: CsrMatrix, labels: np.ndarray, num_groups: int, num_labels: int) -> np.ndarray:
    """Sum the mass of each group per label: G×L."""
    row_offsets, groups, masses = members
    counts = np.zeros((num_groups, num_labels))
    for site, label in enumerate(labels):
        for entry in range(row_offsets[site], row_offsets[site + 1]):
            counts[groups[entry], label] += masses[entry]
    return counts
