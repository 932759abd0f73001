import re
import socket

import jax
import pytest

from jaxevo import save_weights
from jaxevo.problems.influence import init_network


def wait_for_success(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output, errors


def test_help_imports_nothing_heavy(spawn):
    output, imports = wait_for_success(spawn("--help", flags=("-X", "importtime")))
    assert all(command in output for command in ("run", "resume", "influence", "bench", "configs"))
    assert not re.search(r"\| +(jax|numpy|matplotlib|rich)$", imports, re.MULTILINE)


def test_a_repeated_command_compiles_nothing_again(spawn, tmp_path):
    save_weights(tmp_path / "network", init_network(jax.random.key(0)))
    (tmp_path / "graph.txt").write_text("1 2")

    def compiled():
        wait_for_success(spawn("influence", "graph.txt", "-k", 1, "--network", "network"))
        return set((tmp_path / "cache" / "jaxevo").glob("*-cache"))

    assert set() != compiled() == compiled()


def test_two_processes_share_one_run(spawn, job, tmp_path, summary):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = ("--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2)
    options = (job, "--set", "checkpoints=true", "--out", "out", *cluster)
    processes = [spawn("run", *options, "--process-id", index) for index in (0, 1)]
    first, second = (wait_for_success(process)[0] for process in processes)
    assert "Best fitness" in first
    assert "Best fitness" not in second
    fields = summary(tmp_path / "out")
    assert (fields["device"], fields["generations"]) == ("2 × cpu", 6)
    assert fields["best_fitness"] < 3


def test_a_port_in_use_is_named(cli, monkeypatch):
    monkeypatch.delattr("jax.distributed.initialize")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        options = ("--coordinator", address, "--processes", 2, "--process-id", 0)
        assert f"cannot listen on {address}" in cli("run", *options, status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--processes 2", "Give all of"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "--process-id must be"),
    ],
)
def test_a_cluster_is_checked_before_any_connection(cli, monkeypatch, options, message):
    monkeypatch.delattr("jax.distributed.initialize")
    assert message in cli("run", *options.split(), status=1).stderr
