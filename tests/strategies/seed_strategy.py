"""A (1 + λ) evolution strategy whose members are seeds. It needs only the contracts."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxevo.core.contracts import Candidates, Encoding, Members, Strategy, StrategyState
from jaxevo.core.search_space import SearchSpace
from jaxevo.kernels import random


@dataclasses.dataclass(frozen=True)
class SeedEncoding(Encoding):
    """`shared` is the mean. Seed 0 is the mean itself, and any other adds log-uniform noise."""

    def init_members(self, key, layout, arrays, limits, fixed):
        return Members(jnp.uint32(0), arrays), SearchSpace(jnp.ones(()), None, None)

    def decode_members(self, layout, members):
        def sample_offset(seed):
            bits = random.sample_bits_at(jax.random.key(0), seed[None], jnp.arange(layout.size + 1))
            length = jnp.where(seed == 0, 0, 10 ** (-3 * random.uniform(bits[0])))
            return length * random.normal(bits[1:])

        offsets = jnp.vectorize(sample_offset, signature="()->(d)")(members.rows)
        pairs = zip(members.shared, layout.unflatten_genes(offsets), strict=True)
        return [jnp.broadcast_to(mean, offset.shape) + offset for mean, offset in pairs]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SeedStrategy(Strategy):
    def init_state(self, key, start, context):
        seeds = jnp.zeros(start.population_size, jnp.uint32)
        return StrategyState.create(Members(seeds, start.members.shared))

    def propose_candidates(self, keys, state, context, injection):
        """The mean moves to the best member, which competes again as seed 0."""
        best = state.population._replace(rows=state.best.row)
        mean = context.spec.encoding.decode_members(context.spec.layout, best)
        seeds = random.bits(keys[0], state.fitness.shape).at[0].set(0)
        state = state._replace(population=Members(seeds, mean), fitness=state.fitness + jnp.inf)
        return Candidates(seeds), state.replace_rows(seeds, seeds[0])

    def update_state(self, key, state, context, candidates, scores):
        index = jnp.argmin(scores.fitness)
        best = state.best.update(candidates.rows[index], scores, index, context.spec.rescore)
        return state._replace(fitness=scores.fitness, best=best), {}
