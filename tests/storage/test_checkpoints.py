import contextlib
import dataclasses
import errno
import functools
import json
import os
import re
import shutil
import socket

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxevo
from jaxevo.core.contracts import Members
from jaxevo.storage import checkpoint
from jaxevo.storage.directory import CheckpointDirectory

OPTIMIZER = jaxevo.published(8)
MODEL = {
    "w": jnp.ones(3),
    "narrow": jnp.ones(2, jnp.bfloat16),
    "key": jax.random.key(1),
    "empty": jnp.zeros(0),
    "activation": jnp.tanh,
}


@pytest.fixture(scope="module")
def state():
    return OPTIMIZER.init(0, MODEL)


@pytest.fixture(scope="module")
def directory(state, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    jaxevo.save(directory, state, OPTIMIZER)
    return directory


def test_a_users_training_state_round_trips(state, tmp_path, monkeypatch):
    def tree(state, step):
        narrow = jnp.full(2, step, jnp.bfloat16)
        return {"search": state, "adam": optax.adam(1.0).init(narrow), "x": narrow, "step": step}

    monkeypatch.chdir(tmp_path)
    for step in (7, 9, 2):  # the latest save counts, whatever it holds
        jaxevo.save("deep/größe 1", tree(state, step))
    loaded = jaxevo.load("deep/größe 1", like=tree(OPTIMIZER.init(1, MODEL), 0))
    chex.assert_trees_all_equal(loaded, tree(state, 2), strict=True)
    assert type(loaded["step"]) is int
    assert len(list(tmp_path.glob("deep/*/checkpoint-*"))) == 2


def test_like_may_be_abstract(state, directory):
    like = jax.eval_shape(lambda: OPTIMIZER.init(0, MODEL))
    chex.assert_trees_all_equal(jaxevo.load(directory, like), state)


def test_it_opens_on_other_devices_with_other_padding(state, tmp_path):
    def shard_genes(state, devices, padding):
        sharding = NamedSharding(Mesh(jax.devices("cpu")[:devices], "x"), PartitionSpec(None, "x"))
        genes = np.pad(state.population.rows, ((0, 0), (0, -5 % devices)), constant_values=padding)
        return state.replace_strategy(population=Members(jax.device_put(genes, sharding)))

    jaxevo.save(tmp_path, shard_genes(state, 2, 0))
    other = OPTIMIZER.init(1, MODEL)
    for like in (shard_genes(other, 8, 0), shard_genes(other, 1, 0), other):
        genes = jaxevo.load(tmp_path, like).population.rows
        assert (genes.shape, genes.sharding) == (
            like.population.rows.shape,
            like.population.rows.sharding,
        )
        np.testing.assert_array_equal(np.asarray(genes)[:, :5], state.population.rows)


@pytest.mark.parametrize(
    ("optimizer", "changes", "message"),
    [
        (OPTIMIZER, {"w": jnp.ones(4)}, r"'w' was float32\[3\], and is now float32\[4\]"),
        (OPTIMIZER, {"extra": jnp.ones(1)}, "'extra' was absent"),
        (jaxevo.published(10), {}, "population_size was 8, and is now 10"),
        (jaxevo.published(8, maximize=True), {}, "maximize was False"),
        (jaxevo.published(8, lower=0), {}, "lower was absent"),
        (jaxevo.published(8, p_mutation=0.1), {}, "the mutation's p_mutation was None"),
    ],
)
def test_a_checkpoint_of_another_model_or_optimizer_is_refused_by_name(
    directory, optimizer, changes, message
):
    like = jax.eval_shape(lambda: optimizer.init(0, MODEL | changes))
    with pytest.raises(ValueError, match=message):
        jaxevo.load(directory, like, optimizer)


COVARIANCE = jaxevo.genetic(8, mutation=jaxevo.operators.covariance_mutation())
GUIDED = jaxevo.genetic(8, mutation=jaxevo.operators.guided_mutation())


@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        (COVARIANCE, {"mutation": jaxevo.operators.covariance_mutation(["far"])}, "without was"),
        (GUIDED, {"mutation": jaxevo.operators.guided_mutation(optax.sgd(1.0, 0.8))}, "guide was"),
        (OPTIMIZER, {"selection": jaxevo.operators.truncation()}, "selection was 'tri_criterion"),
        (OPTIMIZER, {"crossover": dataclasses.replace}, "crossover was 'uniform_crossover'"),
    ],
)
def test_load_and_minimize_refuse_other_operators(saved, changes, message, tmp_path):
    other = jaxevo.genetic(8, **saved.strategy.operators._asdict() | changes)
    state = saved.init(0, jnp.ones(3))
    jaxevo.save(tmp_path, state)
    with pytest.raises(ValueError, match=message):
        jaxevo.load(tmp_path, jax.eval_shape(lambda: other.init(0, jnp.ones(3))))
    with pytest.raises(ValueError, match=message):
        jaxevo.minimize(jnp.sum, jnp.ones(3), other, state=state, generations=1)


def test_manifest_holds_no_private_identifier(tmp_path):
    optimizer = jaxevo.adaptive()
    jaxevo.save(tmp_path, optimizer.init(0, jnp.ones(3)), optimizer)
    text = next(tmp_path.glob("*/checkpoint.json")).read_text(encoding="utf-8")
    assert not re.search(r"jaxevo|\b_[a-z]", text)
    assert json.loads(text)["optimizer"]["crossover"] == {
        "name": "uniform_crossover",
        "p_crossover": 0.8,
    }


def test_a_later_format_is_refused(state, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", checkpoint.FORMAT_VERSION + 1)
        jaxevo.save(tmp_path, state)
    with pytest.raises(ValueError, match="Upgrade jaxevo"):
        jaxevo.load(tmp_path, state)


def test_late_writes_of_a_failed_save_take_no_space_and_miss_the_next_save(tmp_path):
    directory, failed = CheckpointDirectory(tmp_path), []

    def write_late():
        for path in failed:
            with contextlib.suppress(OSError):
                path.mkdir(exist_ok=True)
                (path / "stray").write_text("old")

    def fail(path):
        failed.append(path)
        write_late()
        raise OSError(errno.ENOSPC, "No space left on device")

    def succeed(path):
        write_late()
        (path / "arrays").write_text("new")

    for _ in range(2):
        with pytest.raises(OSError, match="Is the disk full"):
            directory.add(fail)
        write_late()
    assert not list(tmp_path.rglob("stray"))
    directory.add(succeed)
    assert list(tmp_path.iterdir()) == [directory.find_newest()]
    assert sorted(path.name for path in directory.find_newest().iterdir()) == [
        "arrays",
        "checksums.json",
    ]


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids these names.")
def test_any_directory_name_works(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "rate[0.1]\\*{a,b}?"
    jaxevo.save(f"~/{name}", {"w": jnp.ones(2)})
    np.testing.assert_array_equal(jaxevo.load(tmp_path / name, {"w": jnp.zeros(2)})["w"], 1)
    assert os.listdir(tmp_path) == [name]
    with pytest.raises(ValueError, match=re.escape(name)):
        jaxevo.load(tmp_path / name, {"w": jnp.zeros(3)})


def write_arrays(path):
    (path / "arrays").write_text("data")


def test_foreign_files_are_neither_read_nor_deleted(tmp_path):
    names = ["000002/model.bin", "000500/checksums.json", "unfinished-7/notes", "unfinished-a/x"]
    foreign_files = [tmp_path / f"checkpoint-{name}" for name in [*names, "000003"]]
    for path in foreign_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"model.bin": 1}')
    directory = CheckpointDirectory(tmp_path)
    assert directory.find_newest() is None
    directory.add(write_arrays)
    foreign_files.append(directory.find_newest() / "plot.png")
    foreign_files[-1].write_text("added by the user")
    for _ in range(3):
        directory.add(write_arrays)
    assert all(path.exists() for path in foreign_files)
    assert [path.parent.name[-1] for path in sorted(tmp_path.glob("*/arrays"))] == ["5", "6"]


def test_crash_at_any_file_operation_leaves_a_complete_checkpoint(tmp_path, monkeypatch):
    directory, snapshots = CheckpointDirectory(tmp_path / "run"), []

    def take_snapshot(operation, *args, **kwargs):
        snapshots.append(shutil.copytree(directory.path, tmp_path / str(len(snapshots))))
        return operation(*args, **kwargs)

    with directory.lock():
        for _ in range(2):
            directory.add(write_arrays)
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "unlink", "rmdir"):
                patch.setattr(os, name, functools.partial(take_snapshot, getattr(os, name)))
            directory.add(write_arrays)
    assert len(snapshots) > 7
    for path in snapshots:
        resumed = CheckpointDirectory(path)
        assert resumed.find_newest().name in ("checkpoint-000002", "checkpoint-000003")
        resumed.add(write_arrays)
        assert len(list(path.glob("checkpoint-*"))) == 2


def raise_os_error(code, *_):
    raise OSError(code, os.strerror(code))


def test_unsupported_fsync_is_tolerated_but_a_failed_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", functools.partial(raise_os_error, errno.EINVAL))
    CheckpointDirectory(tmp_path).add(write_arrays)
    monkeypatch.setattr(os, "fsync", functools.partial(raise_os_error, errno.EIO))
    with pytest.raises(OSError, match="Could not save"):
        CheckpointDirectory(tmp_path).add(write_arrays)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_another_host_takes_over(code, tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", functools.partial(raise_os_error, code))
    first, second = CheckpointDirectory(tmp_path), CheckpointDirectory(tmp_path)
    with first.lock():
        first.add(write_arrays)
        with pytest.raises(BlockingIOError, match="Another run"), second.lock():
            pass
        monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
        with second.lock():
            with pytest.raises(BlockingIOError, match="Another run"):
                first.add(write_arrays)
            second.add(write_arrays)


def test_an_invalid_path_is_named_in_the_error(state, tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        jaxevo.load(tmp_path / "nowhere", state)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="is a file"):
        jaxevo.save(tmp_path / "notes", state)
    assert (tmp_path / "notes").read_text() == "mine"
