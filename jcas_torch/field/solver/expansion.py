"""Alpha-expansion (Boykov, Veksler and Zabih), with minimum cuts by PyMaxflow.

Each move is a graph in which a node is 1 if its site switches to α. Its cost is proportional to the number of
sites that may switch, and independent of the number of labels.
"""

from typing import NamedTuple

import maxflow
import numpy as np

from jcas_torch.field.solver.energy import CsrMatrix, Energy, sum_group_masses
from jcas_torch.runtime.jit import compile_kernel, inline_function

MIN_RETAINED_FRACTION = 0.9
"""`_find_active_sites` stops after a pass that retains at least this fraction of the sites."""


MAX_SWEEPS = 8
"""Expansion converges in two or three sweeps. The bound stops rounding errors from cycling between ties."""

CONVERGENCE_FRACTION = 1 / 2000
"""A move that switches a smaller fraction of the sites is applied, but does not trigger another sweep."""


class FlowGraph(NamedTuple):
    """A submodular function of binary nodes: Σ bias · y, plus a cost for each edge whose ends differ.

    Edge e is the pair of arcs 2e and 2e + 1, which have opposite directions.
    """

    bias: np.ndarray
    heads: np.ndarray
    capacities: np.ndarray
    """Cost incurred when an arc's tail is 0 and its head is 1."""


def solve_min_cut(graph: FlowGraph) -> np.ndarray:
    """Return the minimiser with the fewest ones, as booleans."""
    bias, heads, capacities = graph
    network = maxflow.GraphFloat(len(bias), len(heads) // 2)
    nodes = network.add_nodes(len(bias))
    network.add_grid_tedges(nodes, bias, 0)  # Terminal capacities may be negative.
    network.add_edges(heads[1::2], heads[::2], capacities[::2], capacities[1::2])
    network.maxflow()
    return network.get_grid_segments(nodes)


class ExpansionState(NamedTuple):
    """N labels with their G×L counts, and the work buffers of an expansion move."""

    labels: np.ndarray
    counts: np.ndarray
    trial_labels: np.ndarray
    trial_counts: np.ndarray
    """Labels and counts if all active sites switched. Between moves they equal `labels` and `counts`."""
    site_nodes: np.ndarray
    auxiliary_nodes: np.ndarray
    """Graph node index of each of the N sites, and of each of the K×L knots. Between moves all are −1."""

    @classmethod
    def from_labels(cls, energy: Energy, labels: np.ndarray) -> "ExpansionState":
        counts = sum_group_masses(energy.members, labels, len(energy.knot_offsets) - 1, len(energy.unary))
        site_nodes = np.full(len(labels), -1, np.int32)
        auxiliary_nodes = np.full(energy.slopes.shape, -1, np.int32)
        return cls(labels.copy(), counts, labels.copy(), counts.copy(), site_nodes, auxiliary_nodes)


@inline_function
def _find_active_sites(
    energy: Energy, state: ExpansionState, alpha: int, max_savings: np.ndarray
) -> np.ndarray:
    """Return the sites that the optimal move may switch, and switch them in `state.trial_labels`.

    A move is submodular, so switching a site lowers the energy most when all other sites switch too. Start
    with all sites switched, and revert each site whose switch does not lower the energy even then. This
    reduction is exact, and leaves few sites for the cut. A site whose unary cost would rise by its
    `max_savings` or more is excluded beforehand, without a visit to its neighbours.
    """
    unary, neighbours, members, knot_offsets, knots, slopes = energy
    neighbour_offsets, neighbour_sites, affinities = neighbours
    member_offsets, groups, masses = members
    labels, _, trial_labels, trial_counts, _, _ = state
    sites, active_count = np.empty(len(labels), np.uint32), 0
    for site, current_label in enumerate(labels):
        if current_label != alpha and unary[alpha, site] - unary[current_label, site] < max_savings[site]:
            trial_labels[site], sites[active_count] = alpha, site
            active_count += 1
            for entry in range(member_offsets[site], member_offsets[site + 1]):
                trial_counts[groups[entry], current_label] -= masses[entry]
                trial_counts[groups[entry], alpha] += masses[entry]

    while True:
        retained_count = 0
        for site in sites[:active_count]:
            current_label = labels[site]
            energy_delta = unary[alpha, site] - unary[current_label, site]
            for entry in range(neighbour_offsets[site], neighbour_offsets[site + 1]):
                neighbour_label = trial_labels[neighbour_sites[entry]]
                energy_delta += affinities[entry] * (
                    (neighbour_label == current_label) - (neighbour_label == alpha)
                )
            for entry in range(member_offsets[site], member_offsets[site + 1]):
                group, mass = groups[entry], masses[entry]
                for k in range(knot_offsets[group], knot_offsets[group + 1]):
                    energy_delta += slopes[k, alpha] * min(
                        mass, max(0.0, knots[k] - trial_counts[group, alpha] + mass)
                    )
                    energy_delta -= slopes[k, current_label] * min(
                        mass, max(0.0, knots[k] - trial_counts[group, current_label])
                    )
            if energy_delta < 0:
                sites[retained_count] = site
                retained_count += 1
                continue
            trial_labels[site] = current_label
            for entry in range(member_offsets[site], member_offsets[site + 1]):
                trial_counts[groups[entry], current_label] += masses[entry]
                trial_counts[groups[entry], alpha] -= masses[entry]
        if retained_count >= MIN_RETAINED_FRACTION * active_count:
            return sites[:retained_count]
        # Reversing the order on each pass lets decisions propagate in both directions.
        for index in range(retained_count // 2):
            sites[index], sites[retained_count - 1 - index] = sites[retained_count - 1 - index], sites[index]
        active_count = retained_count


@inline_function
def _build_move_graph(energy: Energy, state: ExpansionState, alpha: int, sites: np.ndarray) -> FlowGraph:
    """Build the graph of the move over the active `sites`, which are its first nodes.

    Each knot that the move can cross gets an auxiliary node, which selects the branch of min(count, knot).
    """
    unary, neighbours, members, knot_offsets, knots, slopes = energy
    neighbour_offsets, neighbour_sites, affinities = neighbours
    member_offsets, groups, masses = members
    labels, counts, _, trial_counts, site_nodes, auxiliary_nodes = state
    pair_count = link_count = 0
    for node, site in enumerate(sites):
        site_nodes[site] = node
        pair_count += int(neighbour_offsets[site + 1] - neighbour_offsets[site])
        for group in groups[member_offsets[site] : member_offsets[site + 1]]:
            link_count += 2 * (knot_offsets[group + 1] - knot_offsets[group])
    max_auxiliary_count = min(link_count, slopes.size)
    bias = np.empty(len(sites) + max_auxiliary_count)
    auxiliary_knots = np.empty((max_auxiliary_count, 2), np.int32)
    heads, capacities = np.empty(pair_count + 2 * link_count, np.int32), np.empty(pair_count + 2 * link_count)
    node_count, arc_count = len(sites), 0

    for node, site in enumerate(sites):
        current_label = labels[site]
        bias[node] = unary[alpha, site] - unary[current_label, site]
        for entry in range(neighbour_offsets[site], neighbour_offsets[site + 1]):
            neighbour, affinity = neighbour_sites[entry], affinities[entry]
            if site_nodes[neighbour] < 0:
                bias[node] += affinity * ((labels[neighbour] == current_label) - (labels[neighbour] == alpha))
                continue
            # Differing sites cost `affinity` unless both switch: half goes to each bias, half to the edge.
            half_affinity = affinity / 2 * (labels[neighbour] != current_label)
            bias[node] -= half_affinity
            if site_nodes[neighbour] > node and affinity > 0:
                heads[arc_count], heads[arc_count + 1] = site_nodes[neighbour], node
                capacities[arc_count] = capacities[arc_count + 1] = affinity - half_affinity
                arc_count += 2

        for entry in range(member_offsets[site], member_offsets[site + 1]):
            group = groups[entry]
            for label, sign in ((np.int64(alpha), 1.0), (np.int64(current_label), -1.0)):
                min_count = min(counts[group, label], trial_counts[group, label])
                max_count = max(counts[group, label], trial_counts[group, label])
                for k in range(knot_offsets[group], knot_offsets[group + 1]):
                    cost = slopes[k, label] * masses[entry]
                    if max_count <= knots[k]:
                        bias[node] += sign * cost
                    elif min_count < knots[k] and cost > 0:
                        if auxiliary_nodes[k, label] < 0:
                            auxiliary_nodes[k, label] = node_count
                            auxiliary_knots[node_count - len(sites), 0] = k
                            auxiliary_knots[node_count - len(sites), 1] = label
                            bias[node_count] = sign * slopes[k, label] * (knots[k] - min_count)
                            node_count += 1
                        heads[arc_count], heads[arc_count + 1] = node, auxiliary_nodes[k, label]
                        capacities[arc_count] = cost * (sign > 0)
                        capacities[arc_count + 1] = cost * (sign < 0)
                        arc_count += 2

    for site in sites:
        site_nodes[site] = -1
    for auxiliary_index in range(node_count - len(sites)):
        auxiliary_nodes[auxiliary_knots[auxiliary_index, 0], auxiliary_knots[auxiliary_index, 1]] = -1
    return FlowGraph(bias[:node_count], heads[:arc_count], capacities[:arc_count])


@inline_function
def _apply_move(members: CsrMatrix, state: ExpansionState, sites: np.ndarray, switch_mask: np.ndarray) -> int:
    """Switch the `sites` selected by `switch_mask` and revert the others. Return the number switched."""
    (member_offsets, groups, masses), switch_count = members, 0
    for node, site in enumerate(sites):
        labels, counts = (
            (state.labels, state.counts) if switch_mask[node] else (state.trial_labels, state.trial_counts)
        )
        new_label = state.trial_labels[site] if switch_mask[node] else state.labels[site]
        for entry in range(member_offsets[site], member_offsets[site + 1]):
            counts[groups[entry], labels[site]] -= masses[entry]
            counts[groups[entry], new_label] += masses[entry]
        labels[site] = new_label
        switch_count += switch_mask[node]
    return switch_count


def minimise_energy(energy: Energy) -> np.ndarray:
    """Run alpha-expansion from the unary argmin until convergence. Return N labels as uint8."""
    energy.check_terms()
    state = ExpansionState.from_labels(energy, energy.unary.argmin(0).astype(np.uint8))
    run_expansion_sweeps(energy, state, np.flatnonzero(energy.unary.min(1) < np.inf), MAX_SWEEPS)
    return state.labels


def run_expansion_sweeps(energy: Energy, state: ExpansionState, alphas: np.ndarray, max_sweeps: int) -> None:
    """Apply the optimal expansion move for each of `alphas` in turn, for at most `max_sweeps` sweeps."""
    max_savings, counters = _compute_max_savings(energy), np.zeros(2, np.int64)
    sites, switch_mask = np.empty(0, np.uint32), np.empty(0, bool)
    while True:
        sites, *graph = _advance_to_next_cut(
            energy, state, alphas, max_sweeps, max_savings, counters, sites, switch_mask
        )
        if not len(sites):
            return
        switch_mask = solve_min_cut(FlowGraph(*graph))


@compile_kernel
def _compute_max_savings(energy: Energy) -> np.ndarray:
    """Return for each site an upper bound on the non-unary energy that a change of its label can save."""
    _, (neighbour_offsets, _, affinities), (member_offsets, groups, masses), knot_offsets, _, slopes = energy
    max_slopes, max_savings = np.empty(len(knot_offsets) - 1), np.empty(len(member_offsets) - 1)
    for group in range(len(max_slopes)):
        max_slopes[group] = 0
        for label in range(slopes.shape[1]):
            total = 0.0
            for k in range(knot_offsets[group], knot_offsets[group + 1]):
                total += slopes[k, label]
            max_slopes[group] = max(max_slopes[group], total)
    for site in range(len(max_savings)):
        total = 0.0
        for entry in range(neighbour_offsets[site], neighbour_offsets[site + 1]):
            total += affinities[entry]
        for entry in range(member_offsets[site], member_offsets[site + 1]):
            total += max_slopes[groups[entry]] * masses[entry]
        max_savings[site] = total
    return max_savings


@compile_kernel
def _advance_to_next_cut(
    energy: Energy,
    state: ExpansionState,
    alphas: np.ndarray,
    max_sweeps: int,
    max_savings: np.ndarray,
    counters: np.ndarray,
    sites: np.ndarray,
    switch_mask: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Apply the pending move over `sites`, and every following move that needs no cut.

    `counters` holds the number of moves started, and the number since the last significant change.
    Returns the next move's sites and the fields of its `FlowGraph`. After convergence, there are no sites.
    """
    while True:
        switch_count = _apply_move(energy.members, state, sites, switch_mask)
        if counters[0]:
            counters[1] = 1 if switch_count > CONVERGENCE_FRACTION * len(state.labels) else counters[1] + 1
        if counters[1] == len(alphas) or counters[0] == max_sweeps * len(alphas):
            return sites[:0], np.empty(0), np.empty(0, np.int32), np.empty(0)
        alpha = alphas[counters[0] % len(alphas)]
        counters[0] += 1
        sites = _find_active_sites(energy, state, alpha, max_savings)
        bias, heads, capacities = _build_move_graph(energy, state, alpha, sites)
        if len(heads):
            return sites, bias, heads, capacities
        switch_mask = np.empty(len(sites), np.bool_)
        for node in range(len(sites)):
            switch_mask[node] = bias[node] < 0
