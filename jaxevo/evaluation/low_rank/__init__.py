"""Call an unmodified function on `LowRankArray`s, without building them for each member.

`x @ (base + left @ right)` is computed as `x @ base + (x @ left) @ right`. Under `jax.vmap` over
the factors alone, all members then share one large product with `base`.
"""

from jaxevo.evaluation.low_rank.program import LowRankProgram, trace_low_rank

__all__ = ["LowRankProgram", "trace_low_rank"]
