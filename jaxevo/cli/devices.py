"""Start JAX: its compilation cache, its processes and its devices."""

import contextlib
import os
import shutil
import socket
import warnings
from pathlib import Path

import jax

from jaxevo.cli.errors import print_status

_CACHE_BYTES = 2**28


def init_backend(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Call this before any JAX computation."""
    _enable_compilation_cache()
    if (coordinator, processes, process_id) != (None, None, None):
        _join_cluster(coordinator, processes, process_id)
    if jax.default_backend() == "cpu" and _has_nvidia_gpu():
        is_chosen = jax.config.values["jax_platforms"] == "cpu"
        advice = "unset JAX_PLATFORMS" if is_chosen else "pip install 'jax[cuda13]'"
        message = f"This machine has an NVIDIA GPU, but JAX is on the CPU. To use it, {advice}."
        warnings.warn(message, stacklevel=1)


def is_primary() -> bool:
    """Whether this is the one process that reports and writes files."""
    return jax.process_index() == 0


def describe_devices(mesh: jax.sharding.Mesh | None = None) -> str:
    """The devices that a run uses, such as "cpu" or "8 × NVIDIA H100"."""
    kind = jax.devices()[0].device_kind
    return kind if mesh is None or mesh.size == 1 else f"{mesh.size} × {kind}"


def _enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        directory = Path(home, "jaxevo")
        with contextlib.suppress(OSError):  # Without a cache, a run only starts more slowly.
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("Give all of --coordinator, --processes and --process-id, or none.")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"--coordinator must be HOST:PORT, but it is {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise ValueError(f"--process-id must be from 0 to --processes - 1, not {process_id}.")
    # By default, JAX listens on every interface.
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
    if process_id == 0:
        _check_can_listen(address)
    print_status(f"Waiting for {processes} processes to connect to {coordinator}")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def _check_can_listen(address: str) -> None:
    """JAX may crash the process if it cannot bind the address."""
    host, _, port = address.rpartition(":")
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, sockaddr = addresses[0]
        socket.create_server(sockaddr, family=family).close()
    except OSError as error:
        raise OSError(
            f"Process 0 cannot listen on {address}: {error.strerror}. "
            "Name an address of its machine, with a port that is free."
        ) from None


def _has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
