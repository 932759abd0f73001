"""Every test runs with strict promotion, on a CPU that JAX shows as eight devices."""

import gc
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing creates many long-lived objects, which frequent collections would traverse in vain.
gc.set_threshold(100_000)

# A shell has its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],  # Like the deadline, it goes by the clock.
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Tests, workers and later runs share compiled programs, in pytest's cache directory."""
    if hasattr(config, "cache") and jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def skip_compiler_optimizations(request):
    """Most tests run small programs briefly, so on a CPU compiling takes most of their time.

    An accelerator keeps its optimizations, because they are what can change a result there.
    """
    is_optimized = "optimized" in request.fixturenames or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled kernel has memory maps of its own, and XLA aborts at Linux's 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def raise_product_precision():
    """An accelerator's default products keep three digits, too few to compare two programs."""
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def optimized():
    """Keeps XLA's optimizations on, for a test that runs long or inspects the compiled program."""


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def lenient():
    """JAX's default promotion, for code of other libraries and for users' code in the docs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
