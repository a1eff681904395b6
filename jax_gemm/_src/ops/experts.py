"""Checks the weights of grouped layers, and labels their axes."""

from typing import Any

import numpy as np

from jax_gemm._src.core.axes import Axes, Labelled
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, Ragged
from jax_gemm._src.ops.layer import BATCH, Layers, M, Options

# The weights' one leading axis.
GROUP = BATCH


class ExpertLayers(Layers):
    """Layers whose weights are `[G, K, N]`, and whose rows each use one of the G."""

    _params_keep = (GROUP,)

    def __init__(self, options: Options, x: Any, **weights: Any) -> None:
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

    def grouped(self, groups: Parts, *args: Any, **kwargs: Any) -> tuple[GemmSpec, Operands]:
        """Takes the arguments of `layer`."""
        spec, operands = self.layer(*args, **kwargs)
        ragged = Ragged(M, (GROUP,), has_start=len(groups) == 2)
        return spec.replace(out=spec.out[1:], ragged=ragged), operands._replace(groups=groups)
