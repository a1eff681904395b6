"""Checks the weights of grouped layers, and labels their axes."""

import numpy as np

from jax_gemm._src.core.activation import Fused
from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import Axes, Labelled
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, Ragged
from jax_gemm._src.ops.layer import BATCH, Argument, Layers, M, Options

# The weights' one leading axis.
GROUP = BATCH


class ExpertLayers(Layers):
    """Layers whose weights are `[G, K, N]`, and whose rows each use one of the G."""

    _params_keep = (GROUP,)

    def __init__(self, options: Options, x: Shaped, **weights: Argument) -> None:
        counts = set()
        for name, value in weights.items():
            for part in split(value):
                if part is not None and part.ndim != 3:
                    raise ValueError(
                        f"{options.caller}: {describe(name, part)} must have one matrix per "
                        "expert, [G, K, N], or [G, N, K] with transpose_b. For more leading axes, "
                        "use jax.vmap."
                    )
                counts |= set(np.shape(part)[:1])
        if len(counts) > 1:
            raise ValueError(
                f"{options.caller}: {' and '.join(weights)} must have one number of experts along "
                f"their first axis, but have {' and '.join(map(str, counts))}."
            )
        super().__init__(options, x=x, **weights)
        (self.experts,) = counts

    def _fit_bias(self, name: str, parts: Parts, w: Labelled, out: Axes) -> tuple[Parts, Axes]:
        axes = (GROUP, out[-1])
        if parts[0].shape != self.shape(axes):
            raise self.error(
                f"{describe(name, parts[0])} does not fit {w.text}. A bias has one value per "
                f"expert and column, so shape {list(self.shape(axes))}."
            )
        return parts, axes

    def grouped(
        self,
        groups: Parts,
        x: Labelled,
        w: Labelled,
        bias: tuple[str, Argument],
        *,
        activation: Fused = None,
        last: bool = True,
    ) -> tuple[GemmSpec, Operands]:
        """`layer`, for rows in these groups."""
        spec, operands = self.layer(x, w, bias, activation=activation, last=last)
        ragged = Ragged(M, (GROUP,), has_start=len(groups) == 2)
        return spec.replace(out=spec.out[1:], ragged=ragged), operands._replace(groups=groups)
