"""Compile a generation for H100s on a machine without a GPU, and describe the program.

Nothing runs, so these are the compiler's figures and not measurements. It needs the `cuda` extra:

    JAX_PLATFORMS=cpu uv run --extra cuda python -m benchmarks.h100 [TABLE ...]

Bytes are those of each kernel's operands and results. They are an upper limit on memory traffic:
they include cache hits, and the rows that a scatter or a gather skips. The launches of a loop
inside a generation count once, and its bytes do not count. Without a GPU, XLA uses a bitonic sort
of many launches where it would call CUB, above 22,000 keys.
"""

import functools
import math
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, SingleDeviceSharding

import jaxevo
from benchmarks import large_models
from benchmarks.gpu import PEERS, SHAPES
from benchmarks.search_interfaces import create_searches
from benchmarks.timing import print_chosen_tables, sphere
from examples.pretrained import llama
from jaxevo.core.sharding import MeshSharding

H100 = """
gpu_device_info {
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  threads_per_warp: 32
  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84825604096  memory_bandwidth: 3350000000000
  cuda_compute_capability { major: 9 }
  runtime_version: "13.0.0"  driver_version: "13.0.0"
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }  runtime_version { major: 13 }
"""
INSTRUCTION = r"^ +(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z\-]+)\((.*?)\)(.*)$"
KERNEL_OPCODES = {"fusion", "sort", "copy", "custom-call"}
SLICE_OPCODES = {"gather", "slice", "dynamic-slice"}
COLLECTIVE = r"= (.*?) (all-to-all|all-gather|all-reduce|collective-permute)(?:-start)?\("

# The default chunk size follows the default backend, which here is the CPU.
target_gpu = mock.patch.object(MeshSharding, "platform", "gpu")


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


class Compiled(NamedTuple):
    program: jax.stages.Compiled
    thunks: list[str]  # the kind of each operation that the runtime issues in a generation
    seconds: float  # of processor time, to trace and compile


def create_h100_devices(count):
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=topology
    ).devices


def compile_for_h100(function, start, is_sharded=False):
    """Compile `function(start())` with its argument donated."""
    if is_sharded:
        program = jax.jit(start).lower().compile()
        shapes, shardings = program.out_info, program.output_shardings
    else:
        shapes, device = jax.eval_shape(start), SingleDeviceSharding(create_h100_devices(1)[0])
        shardings = jax.tree.map(lambda _: device, shapes)
    state = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        shardings,
    )
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        program = jax.jit(function, donate_argnums=0).lower(state)
        program = program.compile({"xla_dump_to": directory})
        seconds = time.process_time() - start_time
        sequence = next(Path(directory).glob("*thunk_sequence_after_thunk_passes.txt")).read_text()
    return Compiled(program, re.findall(r"\d+: k(\w+)", sequence.split("body:", 1)[-1]), seconds)


@target_gpu
def compile_scan(start, step):
    def run(state):
        return jax.lax.scan(lambda state, _: (step(state), None), state, length=100)[0]

    return compile_for_h100(run, start)


@target_gpu
def compile_step(optimizer, gene_count):
    """One `step` with all its reports."""
    return compile_for_h100(
        lambda state: optimizer.step(state, sphere),
        lambda: optimizer.init(0, jnp.ones(gene_count)),
        optimizer.mesh is not None,
    )


def get_peak_bytes(program):
    use = program.memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes


def count_shape_bytes(shape):
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def parse_computations(text):
    """The instructions of each computation, both by name. The entry computation is "ENTRY"."""
    return {
        computation.strip().split(" ")[0]: {
            name: Instruction(shape, opcode, re.findall(r"%[\w.\-]+", operands), attributes)
            for name, shape, opcode, operands, attributes in re.findall(
                INSTRUCTION, computation, re.MULTILINE
            )
        }
        for computation in text.split("\n\n")
    }


def get_callee(instruction, attribute, computations):
    return computations[re.search(rf"{attribute}=(%[\w.\-]+)", instruction.attributes)[1]]


def count_read_bytes(name, fusion):
    """The bytes that a fusion reads of its instruction `name`: all, unless it only takes slices."""
    size, total = count_shape_bytes(fusion[name].shape), 0
    for user_name, user in fusion.items():
        if name not in user.operands or (user.opcode == "scatter" and user.operands[0] == name):
            continue
        if user.opcode == "bitcast":
            total += count_read_bytes(user_name, fusion)
        elif user.opcode in SLICE_OPCODES and user.operands[0] == name:
            total += count_shape_bytes(user.shape)
        else:
            return size
    return min(size, total)


def count_kernel_bytes(kernel, computations):
    written = count_shape_bytes(kernel.shape)
    if kernel.opcode != "fusion":
        return 2 * written
    fusion = get_callee(kernel, "calls", computations)
    *_, root = fusion.values()
    if root.opcode == "scatter":  # in place
        written = count_shape_bytes(fusion[root.operands[-1]].shape)
    parameters = (name for name, each in fusion.items() if each.opcode == "parameter")
    return written + sum(count_read_bytes(name, fusion) for name in parameters)


def get_scanned_kernels(computations):
    loop = next(each for each in computations["ENTRY"].values() if each.opcode == "while")
    body = get_callee(loop, "body", computations)
    return {name: each for name, each in body.items() if each.opcode in KERNEL_OPCODES}


def count_launches(compiled):
    """Kernels, copies and library calls."""
    return sum(kind != "CommandBuffer" for kind in compiled.thunks)


def describe_scan(compiled, population_bytes):
    computations = parse_computations(compiled.program.as_text())
    kernels = get_scanned_kernels(computations).values()
    moved_bytes = sum(count_kernel_bytes(each, computations) for each in kernels)
    return {
        "Launches": count_launches(compiled),
        "CUDA graphs": compiled.thunks.count("CommandBuffer"),
        "Bytes, in populations": moved_bytes / population_bytes,
        "Peak memory, in populations": get_peak_bytes(compiled.program) / population_bytes,
        "Compile, s": compiled.seconds,
    }


def compile_own_scan(preset, size, gene_count):
    optimizer = getattr(jaxevo, preset)(size, rescore=False)
    return compile_scan(
        lambda: optimizer.init(0, jnp.ones(gene_count)),
        lambda state: optimizer.step(state, sphere)[0],
    )


def describe_generation(preset, size, gene_count):
    start, step = PEERS[preset](size, gene_count)
    own = compile_own_scan(preset, size, gene_count)
    peer = compile_scan(lambda: start(jax.random.key(0)), step)
    own, peer = (describe_scan(each, 4 * size * gene_count) for each in (own, peer))
    figures = {name: f"{own[name]:.3g} / {peer[name]:.3g}" for name in own}
    return {"Ours / the peer's": f"`{preset}`", "N × D": f"{size:,} × {gene_count:,}"} | figures


def generations():
    """A generation under `scan`, beside evosax on JAX's default key."""
    return (describe_generation(*shape) for shape in SHAPES)


def reports(size=1024, gene_count=131_072):
    for preset in (jaxevo.published, jaxevo.adaptive):
        compiled = compile_step(preset(size, rescore=False), gene_count)
        text = compiled.program.as_text()
        yield {
            f"One `step` at {size:,} × {gene_count:,}": preset.__name__,
            "Launches": count_launches(compiled),
            "CUDA graphs": compiled.thunks.count("CommandBuffer"),
            "Loops": len(re.findall(r"\) (?:while|conditional)\(", text)),
            "Host callbacks": len(re.findall(r'custom_call_target="[^"]*callback', text)),
        }


def describe_search(name, search):
    optimizer, params, objective, constraints = search

    def start():
        return optimizer.init(0, params, constraints=constraints)

    compiled = compile_scan(
        start, lambda state: optimizer.step(state, objective, constraints=constraints)[0]
    )
    return {
        "Search": name,
        "Launches": count_launches(compiled),
        "CUDA graphs": compiled.thunks.count("CommandBuffer"),
        "Loops": compiled.thunks.count("While"),
        "Conditionals": compiled.thunks.count("Conditional"),
    }


def searches():
    """The small searches of `benchmarks.search_interfaces`."""
    return (describe_search(*each) for each in create_searches(14, 7, 3).items())


def count_exchanged_bytes(text):
    """The results of all collectives on one device, those in a loop once for each trip."""
    trips = dict(re.findall(r'body=(%[\w.\-]+).*?"known_trip_count":\{"n":"(\d+)"', text))
    total = 0
    for computation in text.split("\n\n"):
        repeats = int(trips.get(computation.split(" ")[0], 1))
        results = (result for result, _ in re.findall(COLLECTIVE, computation))
        total += repeats * sum(map(count_shape_bytes, results))
    return total


def describe_eight_devices(axis, size=1024, genes=10**8):
    mesh = Mesh(np.array(create_h100_devices(8)), (axis,))
    optimizer = jaxevo.published(size, rescore=False, dtype=jnp.bfloat16, mesh=mesh)
    program = compile_step(optimizer, genes).program
    return {
        f"{size:,} × {genes:,} bfloat16, 8 devices": axis,
        "GB of population on each": 2 * size * genes / 8e9,
        "GB in all on each": get_peak_bytes(program) / 1e9,
        "GB through collectives on each": count_exchanged_bytes(program.as_text()) / 1e9,
    }


def meshes():
    return map(describe_eight_devices, ("members", "genes"))


@target_gpu
def describe_decoder(config, member_count, token_count):
    loss = functools.partial(large_models.compute_decoder_loss, config)
    create_weights = functools.partial(llama.create_random_weights, config, jnp.bfloat16)
    optimizer, shape = jaxevo.adaptive(member_count), ((member_count - 1) // 2, 1, token_count + 1)
    compiled = compile_for_h100(
        lambda x: (optimizer.step(x[0], loss, jaxevo.PerPair(x[1]))[0], x[1]),
        lambda: (optimizer.init(0, create_weights()), jnp.zeros(shape, int)),
    )
    weight_count = large_models.count_weights(jax.eval_shape(create_weights))
    return {
        "bfloat16 weights": f"{weight_count:,}",
        "Members × tokens": f"{member_count} × {token_count}",
        "Peak GB": get_peak_bytes(compiled.program) / 1e9,
        "Compile, CPU seconds": round(compiled.seconds),
    }


def decoders():
    yield describe_decoder(large_models.DECODER_1_5B, 256, 256)
    yield describe_decoder(large_models.DECODER_7B, 64, 64)


if __name__ == "__main__":
    print("The compiler's figures for an H100, not measurements. Compiled with", end=" ")
    print_chosen_tables(__doc__, generations, reports, searches, meshes, decoders)
