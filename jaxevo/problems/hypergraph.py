"""Hypergraphs, stored sparsely in the forms that a cascade needs."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its subpackages load on first use.
from jax.typing import DTypeLike

type NodeId = int | str

MAX_MEMBERSHIPS = 2_000_000
MAX_WIDTH = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Links:
    """A sparse matrix of ones, with each row split into segments of equal width.

    A segment is a column of `first` or `rest`, padded with the index just past the end.
    """

    first: jax.Array  # (width, rows): the first segment of every row
    rest: jax.Array  # (width, segments): the remaining segments of long rows
    row_indices: jax.Array  # (segments,): the row of each of those

    def sum(self, values: jax.Array, dtype: DTypeLike) -> jax.Array:
        """For each row, the sum in `dtype` of the rows of `values` that it links to.

        The type of `values` only has to hold the sum of `MAX_WIDTH` of them.
        """
        # Without the barrier, XLA computes a value again for every link that reads it.
        values = jax.lax.optimization_barrier(jnp.pad(values, ((0, 1), (0, 0))))
        first, rest = (_sum_segments(values, p).astype(dtype) for p in (self.first, self.rest))
        return first.at[self.row_indices].add(rest, mode="promise_in_bounds")


def _sum_segments(values: jax.Array, segments: jax.Array) -> jax.Array:
    """XLA fuses a few added gathers into one loop, several times faster than a segment sum."""
    return reduce(jnp.add, (values.at[rows].get(mode="promise_in_bounds") for rows in segments))


def _build_links(matrix: "scipy.sparse.csr_array", padding: int) -> Links:
    lengths = np.diff(matrix.indptr)
    width = int(np.clip(np.ceil(lengths.mean()), 1, MAX_WIDTH))
    rows = np.arange(len(lengths))
    row_indices = np.repeat(rows, (lengths - 1) // width)
    segment_number = 1 + np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)

    def gather_segments(rows: np.ndarray, offset: np.ndarray | int) -> jax.Array:
        positions = matrix.indptr[rows] + offset + np.arange(width)[:, None]
        linked = matrix.indices.take(positions, mode="clip")
        inside = positions < matrix.indptr[rows + 1]
        return jnp.asarray(np.where(inside, linked, padding).astype(np.uint32))

    rest = gather_segments(row_indices, segment_number * width)
    return Links(gather_segments(rows, 0), rest, jnp.asarray(row_indices.astype(np.uint32)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hypergraph:
    """A pytree whose size is linear in the number of memberships.

    Its vertices are the nodes and then the hyperedges. Node i is `ids[i]`, and the ids ascend,
    integers before names. Each membership makes a node and a hyperedge neighbours: those of vertex
    v are `neighbours[starts[v] : starts[v + 1]]`. The `Links` hold the same memberships in a form
    for sums.
    """

    starts: jax.Array
    neighbours: jax.Array
    nodes_of_edges: Links
    edges_of_nodes: Links
    ids: tuple[NodeId, ...] = field(metadata={"static": True}, repr=False)

    @property
    def node_count(self) -> int:
        return len(self.ids)

    @property
    def edge_count(self) -> int:
        return len(self.starts) - 1 - self.node_count

    @property
    def membership_count(self) -> int:
        return len(self.neighbours) // 2

    @property
    def degrees(self) -> jax.Array:
        return jnp.diff(self.starts[: self.node_count + 1])

    @property
    def sizes(self) -> jax.Array:
        return jnp.diff(self.starts[self.node_count :])


def from_hyperedges(hyperedges: Iterable[Iterable[NodeId]]) -> Hypergraph:
    """Build a hypergraph from lists of node ids, which are integers or names.

    A node repeated in a hyperedge counts once, a repeated hyperedge counts each time, and an empty
    one is left out. The lists may hold `MAX_MEMBERSHIPS` ids in all.
    """
    members: list[NodeId] = []
    sizes = []
    for number, hyperedge in enumerate(hyperedges, 1):
        if isinstance(hyperedge, str | bytes | dict) or not isinstance(hyperedge, Iterable):
            raise ValueError(f"hyperedge {number} is {hyperedge!r:.40}, not a list of node ids")
        nodes = list(itertools.islice(hyperedge, MAX_MEMBERSHIPS + 1))
        check_memberships(len(members) + len(nodes))
        if distinct := {_to_node_id(node, position, number) for position, node in enumerate(nodes)}:
            members.extend(distinct)
            sizes.append(len(distinct))
    if not members:
        raise ValueError("there are no hyperedges; give at least one, as a list of node ids")

    ids = tuple(sorted(set(members), key=lambda node: (isinstance(node, str), node)))
    index = {node: position for position, node in enumerate(ids)}
    edges = np.repeat(np.arange(len(sizes)), sizes)
    nodes = np.array([index[node] for node in members])
    by_edge = scipy.sparse.csr_array((np.ones(len(nodes), np.int8), (edges, nodes)))
    by_node = by_edge.T.tocsr()
    starts = np.r_[by_node.indptr, len(nodes) + by_edge.indptr[1:]].astype(np.int32)
    neighbours = np.r_[len(ids) + by_node.indices, by_edge.indices].astype(np.int32)
    links = _build_links(by_edge, padding=len(ids)), _build_links(by_node, padding=len(sizes))
    return Hypergraph(jnp.asarray(starts), jnp.asarray(neighbours), *links, ids)


def _to_node_id(node: Any, position: int, number: int) -> NodeId:
    if isinstance(node, str):
        return str(node)
    if isinstance(node, Integral) and not isinstance(node, bool):
        return int(node)
    if position >= 2 and isinstance(node, float | dict):
        raise ValueError(
            f"hyperedge {number} looks like a weighted edge, with weight {node!r:.40}. Weights are "
            "not supported: remove them or, if that is a node, put its name in double quotes"
        )
    raise ValueError(f"hyperedge {number} has {node!r:.40}; a node id is an integer or a name")


def check_memberships(count: int) -> None:
    if count > MAX_MEMBERSHIPS:
        raise ValueError(f"there are more memberships than the limit of {MAX_MEMBERSHIPS:,}")
