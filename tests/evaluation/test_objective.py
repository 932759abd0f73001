import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.contracts import Members
from jaxevo.evaluation.objective import ObjectiveSpec, call_objective, read_scores
from jaxevo.evaluation.traced import TracedEvaluator

START = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("objective", "args", "expected"),
    [
        (lambda x, key: key, (), "new"),
        (lambda x, key: key, ("given",), "given"),
        (lambda x, key=None: key, (), None),
        (lambda x, key, batch: (key, batch), ("batch",), ("new", "batch")),
        (lambda x, batch, key, rate=1: (batch, key), ("batch",), ("batch", "new")),
        (lambda x, *rest, key: (*rest, key), (1, 2), (1, 2, "new")),
        (lambda key: key, (), "params"),
        (functools.partial(lambda x, rate, key: (rate, key), rate=2), (), (2, "new")),
        (functools.partial(lambda x, key: key, key="own"), (), "own"),
    ],
)
def test_key_is_passed_only_to_an_unfilled_required_parameter(objective, args, expected):
    assert call_objective(objective, "params", args, "new") == expected


def test_a_missing_argument_is_not_filled_with_the_key():
    with pytest.raises(TypeError, match="'batch'"):
        call_objective(lambda x, batch, key: 0, "params", (), "new")


@pytest.mark.parametrize(
    ("output", "has_aux", "error", "message"),
    [
        (np.ones(2), False, ValueError, r"scalar.*shape \(2,\)"),
        (np.complex64(1), False, ValueError, "real scalar"),
        (None, False, TypeError, "not NoneType"),
        ((1.0, {}), False, TypeError, "pass has_aux=True"),
        (1.0, True, TypeError, "must return a pair"),
    ],
)
def test_invalid_output_is_rejected(output, has_aux, error, message):
    with pytest.raises(error, match=message):
        read_scores(output, has_aux)


@pytest.mark.parametrize(("actual", "expected"), [((1,), ()), ((1, 1), ()), ((3, 1), (3,))])
def test_trailing_axes_of_length_one_are_dropped(actual, expected):
    assert read_scores(np.ones(actual), False, expected)[0].shape == expected


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 1, 3, 5])
def test_chunks_score_every_member_at_its_index(chunk_size, batched):
    genes = np.arange(21, dtype=np.float32).reshape(7, 3)
    objective_spec = ObjectiveSpec(
        lambda x, offset: (x.sum(-1) + offset, x[..., 0]), (1,), True, batched
    )
    state = jaxevo.published(8).init(0, START)
    evaluate = TracedEvaluator(objective_spec, chunk_size).evaluate_members
    fitness, aux, *_ = jax.jit(lambda x: evaluate(None, state, [Members(x)]))(genes)
    np.testing.assert_array_equal(fitness, genes.sum(1) + 1)
    np.testing.assert_array_equal(aux["aux"], genes[:, 0])


def test_all_members_share_a_new_key_in_each_generation():
    optimizer = jaxevo.published(8)
    state, draws = optimizer.init(0, START), set()
    for _ in range(3):
        state, _ = optimizer.step(state, lambda x, key: jax.random.uniform(key))
        (draw,) = np.unique(optimizer.population(state)[1])
        draws.add(draw)
    assert len(draws) == 3


@pytest.mark.parametrize("rescore", [True, False])
def test_info_has_the_scalar_auxiliaries_of_the_best_member(rescore):
    def objective(x, key):
        others = {"vector": x, "text": "ok", "key": key}
        return x @ x, {"first": x[0], "flags": {"up": x[1] > 0}, "failures": x[2], **others}

    optimizer = jaxevo.published(8, rescore=rescore)
    state = optimizer.init(0, START)
    for _ in range(8):
        state, info = optimizer.step(state, objective, has_aux=True)
        best = np.asarray(optimizer.best(state)[0])
        reported = [info[name] for name in ("first", "flags/up", "aux/failures", "failures")]
        np.testing.assert_array_equal(reported, [best[0], best[1] > 0, best[2], 0])
    assert not {"vector", "text", "key"} & set(info)


def test_a_batched_objective_must_score_each_member():
    optimizer = jaxevo.published(8)
    with pytest.raises(ValueError, match="one real score for each member"):
        optimizer.step(optimizer.init(0, START), jnp.sum, batched=True)
