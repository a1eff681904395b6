"""Packs, inside the call, unpacked weights that the kernels take only packed.

Those are weights with an offset, or with a partial last block along K. The call's own axes stay as
the caller labelled them until it is lowered, so transformations and XLA's back end never see this.
"""

from collections.abc import Sequence

import jax

from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import Axes, align, select_sharding
from jax_gemm._src.core.spec import PARAMS, GemmSpec, flatten
from jax_gemm._src.operands import codec
from jax_gemm._src.primitive.primitive import gemm


def is_needed(spec: GemmSpec) -> bool:
    form = spec.formats.b
    return not form.is_packed and (form.has_offset or form.block != 0)


def _columns(spec: GemmSpec) -> Axes:
    return tuple(x for x in spec.b if x != _k(spec) and (x in spec.a) != (x in spec.out))


def _k(spec: GemmSpec) -> int:
    return spec.b_steps[0]


def is_possible(spec: GemmSpec, avals: Sequence[Shaped]) -> bool:
    sizes = spec.sizes(avals)
    return not any(jax.export.is_symbolic_dim(sizes[x]) for x in (*_columns(spec), _k(spec)))


def run(spec: GemmSpec, *flat: jax.Array) -> list[jax.Array]:
    """Equals the call itself."""
    operands, form, sizes = spec.operands(flat), spec.formats.b, spec.sizes(flat)
    k, columns = _k(spec), _columns(spec)
    # Panels run along the longest axis of columns. Weights without one get one of size 1.
    n = max(columns, key=sizes.__getitem__, default=max(spec.labels) + 1)
    out = spec.out if columns else (*spec.out, n)
    axes = (*(label for label in spec.b if label not in (n, k)), n, k)

    def packed_params(x: jax.Array) -> jax.Array:
        x = align(x, form.axes, axes)
        shape = (*(sizes.get(label, 1) for label in axes[:-1]), x.shape[-1])
        return codec.params_to_panels(codec.spread(x, shape))

    element = form.element_name
    b = tuple(codec.to_panels(align(x, spec.b, axes), element) for x in operands.b)
    params = {name: tuple(map(packed_params, getattr(operands, name))) for name in PARAMS["b"]}
    padding = codec.padding_of((sizes.get(n, 1), sizes[k]), element)
    block = form.block if form.has_blocks else sizes[k] + padding[1]
    packed = form._replace(padding=padding, axes=axes, has_blocks=True, block=block)
    whole = spec.replace(
        b=axes,
        out=out,
        out_sharding=spec.out_sharding and select_sharding(spec.out_sharding, spec.out, out),
        formats=spec.formats._replace(b=packed),
    )
    results = flatten(gemm(whole, operands._replace(b=b, **params)))
    return results if columns else [x.squeeze(-1) for x in results]
