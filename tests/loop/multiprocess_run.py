"""Run one search on two processes, kill one, resume on other devices, and print the results.

This process only imports modules. Each worker is a fork of it, which starts JAX for itself.
"""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import jax
import numpy as np

import jaxevo.loop.checkpointing

PROCESS_COUNT, TIMEOUT = 2, 300


def run_search(mesh=None, **options):
    model = {"w": np.ones((11, 3), "float32"), "n": np.arange(2)}
    optimizer = jaxevo.published(9, mesh=mesh)
    return jaxevo.minimize(
        lambda model: (model["w"] ** 2).sum(), model, optimizer, key=0, generations=30, **options
    )


def run_mirrored_search(mesh=None, is_sharded=False, **options):
    model = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")
    if is_sharded:
        sharding = jax.NamedSharding(mesh, jax.P("genes"))
        model = jax.make_array_from_callback(model.shape, sharding, model.__getitem__)
    optimizer = jaxevo.mirrored(7, mesh=mesh)
    return jaxevo.minimize(
        lambda w: (w**2).sum(), model, optimizer, key=0, generations=6, **options
    )


def report_mirrored_searches(directory):
    """The scores and the fraction of the best model on a device, for each use of the mesh."""
    reports = []
    for axis in ("members", "genes"):
        mesh = jax.make_mesh((jax.device_count(),), (axis,))
        result = run_mirrored_search(mesh, axis == "genes", checkpoint_dir=directory / axis)
        fraction = result.best.addressable_data(0).size / result.best.size
        reports.append([result.history["mean_fitness"].tolist(), fraction])
    return reports


def run_worker(directory, address, index, device_count, kill_generation):
    """Only the last process is killed."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", device_count)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, PROCESS_COUNT, index, **options)

    def callback(result):
        if (result.generations, index) == (kill_generation, PROCESS_COUNT - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    mesh = jax.make_mesh((jax.device_count(),), ("members",))
    saving = {"checkpoint_dir": directory / "run", "checkpoint_every": 5}
    result = run_search(mesh, callback=callback, every=5, seconds=1e6, **saving)
    rows = result.state.population.rows
    fractions = [shard.data.size / rows.size for shard in rows.addressable_shards]
    output = [result.history["best_fitness"].tolist(), result.best["w"].tolist(), fractions]
    output.append(report_mirrored_searches(directory))
    (directory / f"output-{index}.json").write_text(json.dumps(output))
    jax.distributed.shutdown()


def run_workers(directory, device_count, kill_generation=None):
    """Their exit codes. After a kill, the other process is killed too."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = []
    try:
        for index in range(PROCESS_COUNT):
            arguments = directory, address, index, device_count, kill_generation
            workers.append(
                multiprocessing.get_context("fork").Process(None, run_worker, args=arguments)
            )
            workers[-1].start()
        for worker in workers[-1:] if kill_generation else workers:
            worker.join(TIMEOUT)
        return [worker.exitcode for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


if __name__ == "__main__":
    gc.disable()  # A collection in a fork would copy all of this process's objects.
    directory = Path(sys.argv[1])
    report = {"killed": run_workers(directory, device_count=2, kill_generation=15)[-1]}
    report["checkpoint_count"] = len(list(directory.glob("run/checkpoint-0*")))
    report["resumed"] = run_workers(directory, device_count=1)
    print(json.dumps(report))
