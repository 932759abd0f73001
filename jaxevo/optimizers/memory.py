"""The memory that a search needs, computed before any of it is allocated."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import MIN_POPULATION_SIZE
from jaxevo.core.state import State
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.evaluation.traced import count_decoded_bytes, get_default_chunk_size

_WORKING_BYTES_PER_GENE = 8  # two float32 vectors: the centroid, and the best member
_GRADIENT_COPY_COUNT = 2  # of the largest leaf, without genes: its gradient and its update
_POOL_COPY_COUNT = 2  # of the archive of `pareto`, which it merges with the children and reorders
_PARTIAL_SUM_FRACTION = 3 / 16  # of the population's bytes, for the distances on a CPU
_MIN_BFLOAT16_FRACTION = 0.6  # of the bytes needed: with more available, bfloat16 should fit
_PROCESS_DIRECTORY = Path("/proc/self")
_CGROUP_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}


class Memory(NamedTuple):
    """Bytes on each device."""

    state: int  # the population, the model, and the operators' own state
    working: int  # the children, the models being scored, and scratch space
    available: int | None  # the capacity of one device, if it reports one

    @property
    def total(self) -> int:
        return self.state + self.working

    @property
    def fits(self) -> bool:
        return self.available is None or self.total <= self.available

    def __str__(self) -> str:
        capacity = "" if self.available is None else f", of {_format_bytes(self.available)}"
        return f"{_format_bytes(self.total)} on each device{capacity}"


def _format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def count_bytes(tree: PyTree) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(tree))


def compute_memory(state: State, chunk_size: int | None) -> Memory:
    """By arithmetic on the shapes of a state, leaving out what the objective itself allocates."""
    if not state.spec.encoding.has_genes:
        return _compute_memory_without_genes(state, chunk_size)
    sharding, rows = state.spec.sharding, state.population.rows
    device_count = sharding.device_count
    population = count_bytes(rows) // device_count
    stored = population + count_bytes(state) - count_bytes(rows)
    chunk_size = max(device_count, min(len(rows), chunk_size or get_default_chunk_size(state)))
    scratch = count_decoded_bytes(state) * chunk_size
    if sharding.platform == "cpu" and device_count == 1 and rows.dtype.itemsize >= 4:
        scratch = max(scratch, int(_PARTIAL_SUM_FRACTION * population))
    scratch += _WORKING_BYTES_PER_GENE * state.spec.gene_count
    working = population + scratch // device_count
    if state.spec.objective_count:
        working = max(working, _POOL_COPY_COUNT * stored)
    return Memory(stored, working, _get_available_bytes(state))


def _compute_memory_without_genes(state: State, chunk_size: int | None) -> Memory:
    """The state is a few copies of the model, and the update needs the leaves' gradients."""
    sharding, layout = state.spec.sharding, state.spec.layout
    stored = sharding.count_shard_bytes(state.replace_constants(frozen=[]))
    stored += sharding.count_shard_bytes(state.constants.frozen, is_frozen=True)
    gradients = [jax.ShapeDtypeStruct(leaf.shape, layout.dtype) for leaf in layout.real.leaves]
    sizes = sharding.count_shard_bytes(gradients)
    # XLA:CPU keeps the gradients of all leaves at once.
    working = max(_GRADIENT_COPY_COUNT * max(sizes), sum(sizes) * (sharding.platform == "cpu"))
    chunk_size = min(state.fitness.size, chunk_size or get_default_chunk_size(state))
    working += count_decoded_bytes(state) * -(
        -chunk_size // sharding.count_evaluation_devices(False)
    )
    return Memory(sum(stored), working, _get_available_bytes(state))


def _get_available_bytes(state: State) -> int | None:
    mesh = state.spec.sharding.mesh
    devices = mesh.local_devices if mesh else jax.local_devices()[:1]
    if not devices:
        return None
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()]) // len(devices)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limit of this process's cgroup and of each ancestor, in v2 and in v1."""
    try:
        files = _PROCESS_DIRECTORY / "cgroup", _PROCESS_DIRECTORY / "mountinfo"
        memberships, mounts = (x.read_text("utf-8", "surrogateescape").splitlines() for x in files)
    except OSError:  # Only Linux has cgroups.
        return
    cgroups = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mounts:
        (root, mount_point), filesystem = mount.split()[3:5], mount.partition(" - ")[2].split()[0]
        if filesystem not in cgroups:
            continue
        # A container may mount only its own subtree, which `root` names.
        cgroup = cgroups[filesystem]
        relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
        for level in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # No file, or "max", means no limit.
                yield int(Path(mount_point, level, _CGROUP_LIMIT_FILES[filesystem]).read_text())


def check_memory(state: State, chunk_size: int | None) -> None:
    """Raise `MemoryError` if a state of these shapes cannot run, with options that would help."""
    memory = compute_memory(state, chunk_size)
    if memory.available is None or memory.fits:
        return
    fraction = memory.available / memory.total
    has_genes = state.spec.encoding.has_genes
    options = (_list_gene_options if has_genes else _list_model_options)(state, fraction)
    if chunk_size and compute_memory(state, 1).fits:
        options.insert(0, "a lower chunk_size")
    size = len(state.population.rows)
    if has_genes and (smaller := int(size * fraction) - 2) >= MIN_POPULATION_SIZE:
        options.insert(0, f"population_size={smaller}")
    raise MemoryError(
        f"A search of {size:,} members with {state.spec.gene_count:,} genes needs {memory}. "
        f"To make it fit, use {', '.join(options)}, or a mask that leaves fewer genes."
    )


def _list_model_options(state: State, fraction: float) -> list[str]:
    """For a state without genes, of which `fraction` fits. More members take no more memory."""
    sharding = state.spec.sharding
    shard_count = sharding.device_count // sharding.count_evaluation_devices(False)
    options = [f"params sharded over {math.ceil(shard_count / fraction)} such devices or more"]
    if state.best.shared is not None:
        options.insert(0, "rescore=True, which keeps no copy of the best member")
    return options


def _list_gene_options(state: State, fraction: float) -> list[str]:
    device_count = math.ceil(state.spec.sharding.device_count / fraction)
    options = [f"a mesh of {device_count} such devices or more"]
    if state.spec.encoding != DenseEncoding():
        options.insert(0, "a lower rank")
    elif any(len(leaf.shape) > 1 for leaf in state.spec.layout.searched):
        options.insert(0, "encoding=jaxevo.low_rank(4)")
    if state.population.rows.dtype.itemsize == 4 and fraction > _MIN_BFLOAT16_FRACTION:
        options.insert(0, "dtype=jnp.bfloat16")
    return options
