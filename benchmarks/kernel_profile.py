"""The device time of each GPU kernel in a call, from JAX's profiler."""

import collections
import tempfile
from pathlib import Path

import jax


def profile_kernels(run):
    """Call `run()` once. Gives the launch count and the microseconds of each kernel, by name."""
    counts, durations = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            run()
        profile_path = next(Path(directory).rglob("*.xplane.pb"))
        planes = jax.profiler.ProfileData.from_file(str(profile_path)).planes
        lines = (line for plane in planes if "GPU" in plane.name for line in plane.lines)
        for event in (event for line in lines if "Stream" in line.name for event in line.events):
            counts[event.name] += 1
            durations[event.name] += event.duration_ns / 1e3
    return counts, durations
