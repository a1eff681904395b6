"""Weights in the layout that the CPU kernels read fastest. docs/quantization.md has the format."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType, PyTree, Shape
from jax_gemm._src.core.axes import unsplit
from jax_gemm._src.core.dtypes import BYTES, FLOATS, UNSIGNED, describe, held_in, unit_of
from jax_gemm._src.core.formats import PANEL, Padding, unpacked_shape
from jax_gemm._src.core.gated import Gated, join, split
from jax_gemm._src.operands import blocks, codec, qarray
from jax_gemm._src.operands.blocks import Cut
from jax_gemm._src.operands.counts import is_concrete
from jax_gemm._src.operands.qarray import QArray, check_blocks
from jax_gemm._src.operands.record import Record

_PLAIN = FLOATS + BYTES

# The parameters, in the order of the leaves. Version 1 has the first two.
PARAMS = ("scale", "zero_point", "offset", "outer_scale", "outer_offset")
_ELEMENTS_OF_VERSION_2 = ("uint4", "float4_e2m1fn", "int6")
# The dtypes that parameters have in version 1 unless `Format.dtypes` says otherwise.
_WIDE = {name: "int32" if name == "zero_point" else "float32" for name in PARAMS}

# By name, those parameters that one part has.
Params = dict[str, jax.Array]


class Format(NamedTuple):
    """What the leaves of a `Packed` cannot tell. Release 0.1.0 had the fields without defaults."""

    dtype: str  # A row of the table of dtypes.
    # N and K if they end inside a panel, a word or a block, else 0. Such an axis cannot be split.
    uneven: tuple[int, int]
    # For each parameter that is present, how many columns shared one when they were packed.
    columns: tuple[int, ...]
    transposed: bool  # Whether `pack` was given [N, K].
    activations: str | None
    quantizes_blocks: bool = False  # Whether the activations are quantised in the weights' blocks.
    dtypes: tuple[str, ...] = ()  # Those of the parameters, unless all are float32 or int32.
    uneven_columns: int = 0  # N, if the last columns that shared a parameter were fewer.
    # Only version 2 has the rest. It states its blocks in steps of K, with 0 for one whole block.
    further: tuple[str, ...] = ()  # The parameters that it has besides scale and zero point.
    block: int = 0
    outer_block: int = 0

    @property
    def version(self) -> int:
        return 2 if self.further or self.block or self.dtype in _ELEMENTS_OF_VERSION_2 else 1

    @property
    def padding(self) -> Padding:
        return codec.padding_of(self.uneven, self.dtype)


def _has_dtype(name: str, params: Params, form: Format) -> bool:
    """A checkpoint of 0.1.0 may restore wider parameters than `pack` makes."""
    packed = dict(zip(params, form.dtypes, strict=False)).get(name, _WIDE[name])
    widened = packed if f"outer_{name}" in params else _WIDE[name]
    return params[name].dtype.name in (packed, widened)


def _has_blocks(name: str, params: Params, form: Format, words: int, k: int) -> bool:
    found = params[name].shape[-2]
    if form.version == 1:
        return found == params["scale"].shape[-2] and found != 0 and words % found == 0
    block = form.outer_block if name.startswith("outer") else form.block
    return bool(found == (blocks.count(k, block) if block else 1))


def _agree(panels: jax.Array, params: Params, form: Format) -> bool:
    if panels.ndim < 3 or panels.shape[-1] != PANEL or panels.dtype != np.uint32:
        return False
    *_, words, _ = panels.shape
    *_, n, k = unpacked_shape(panels.shape, form.dtype, form.padding)
    is_whole = words % unit_of(form.dtype).words == 0 and (
        form.uneven[1] != 0 or k % (form.outer_block or form.block or 1) == 0
    )
    has_all = len(params) == len(form.columns) and (not params or "scale" in params)
    return (
        is_whole
        and has_all
        and tuple(name for name in params if name in PARAMS[2:]) == form.further
        and all(known in (0, size) for known, size in zip(form.uneven, (n, k), strict=True))
        and all(
            x.shape == (*panels.shape[:-2], *x.shape[-2:-1], PANEL)
            and x.ndim == panels.ndim
            and _has_dtype(name, params, form)
            and _has_blocks(name, params, form, words, k)
            for name, x in params.items()
        )
    )


class Packed(Record):
    """What `pack` returns. It is a pytree, and the same on every machine.

    Its leading axes are those of the weights, so `vmap`, `scan` and `jax.tree.map` can slice them.

    >>> w = jg.pack(jnp.arange(6.0).reshape(2, 3))
    >>> w.shape, w.unpack().tolist()
    ((2, 3), [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])
    """

    # A checkpoint stores these names and not the format, so the version is part of the first.
    # Whatever version 1 can describe keeps that version, and so its checkpoints.
    LEAVES = ("panels_v1", *PARAMS[:2])
    LEAVES_V2 = ("panels_v2", *PARAMS)
    STATIC = ("format",)
    # Each is a `Gated` pair if the weights are. The parameters are [..., panels, blocks, 16].
    panels_v1: PyTree
    panels_v2: PyTree
    scale: PyTree
    zero_point: PyTree
    offset: PyTree = None
    outer_scale: PyTree = None
    outer_offset: PyTree = None
    format: Format

    def _leaf_names(self) -> tuple[str, ...]:
        return self.LEAVES if self.format.version == 1 else self.LEAVES_V2

    @classmethod
    def unchecked(cls, *fields: object) -> Self:
        """From the leaves of its version, and then the format."""
        w = object.__new__(cls)
        w._set(format=fields[-1])
        w._set(**dict(zip(w._leaf_names(), fields[:-1], strict=True)))
        return w

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        (form,) = fields
        values: list[Any] = [tuple(x) if isinstance(x, list) else x for x in form]
        return (Format(*values),)

    def __init__(self) -> None:
        raise TypeError("A Packed is made by jax_gemm.pack.")

    @property
    def dtype(self) -> DType:
        return held_in(self.format.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights as they were given to `pack`."""
        parts = parts_of(self)
        for panels, params in parts:
            if not _agree(panels, params, self.format):
                found = ", ".join(describe("a leaf", x) for x in (panels, *params.values()))
                raise ValueError(
                    f"Packed: with {found}, it is no longer what pack made. Map or slice only the "
                    "weights' own leading axes, split N and K only in whole panels and blocks, and "
                    "keep the dtypes."
                )
        *leading, n, k = unpacked_shape(parts[0][0].shape, self.format.dtype, self.format.padding)
        return (*leading, n, k) if self.format.transposed else (*leading, k, n)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            f"{describe('A Packed', self)} cannot be read as an array. Pass it to a product or a "
            "layer of jax_gemm, such as jax_gemm.dot_general, or call its unpack()."
        )

    def unpack(self) -> Any:
        """The weights that were packed, bit for bit and in their layout."""
        return _unpack(self)


def panels_of(w: Packed) -> PyTree:
    """Its first leaf, whichever version it has."""
    return w.tree_flatten()[0][0]


def parts_of(w: Packed) -> list[tuple[jax.Array, Params]]:
    """The panels and the parameters of each part."""
    present = {name: split(x) for name in PARAMS if (x := getattr(w, name)) is not None}
    return [
        (panels, dict(zip(present, params, strict=True)))
        for panels, *params in zip(split(panels_of(w)), *present.values(), strict=True)
    ]


def _unpack_part(panels: jax.Array, packed: Params, form: Format) -> jax.Array | QArray:
    def as_given(x: jax.Array) -> jax.Array:
        return x if form.transposed else x.mT

    def noted(x: jax.Array, columns: int, steps: int) -> blocks.Notes:
        last_two = (columns, steps) if form.transposed else (steps, columns)
        return blocks.notes_of(x.shape, (*[0] * (x.ndim - 2), *last_two))

    values = as_given(codec.from_panels(panels, form.dtype, form.padding))
    if not packed:
        return values
    n = values.shape[-2 if form.transposed else -1]
    columns = dict(zip(packed, form.columns, strict=True))
    if n != form.uneven_columns and (form.uneven_columns or any(n % x for x in form.columns)):
        # This is a share of the columns, which need not begin where their blocks do.
        columns = dict.fromkeys(columns, 1)
    arrays = {}
    for name, in_panels in packed.items():
        x = codec.params_from_panels(in_panels, form.padding)
        x = x if columns[name] == 1 else unsplit(x)[..., :: columns[name], :]
        arrays[name] = as_given(x.astype(np.int32) if name == "zero_point" else x)

    params: dict[str, qarray.Factor] = {x: arrays[x] for x in PARAMS[:3] if x in arrays}
    partial = next((columns[name] for name in params if n % columns[name]), 0)
    for name in ("scale", "offset"):
        if (outer := f"outer_{name}") in arrays:
            shared = blocks.count(columns[outer], columns[name])
            notes = noted(arrays[name], shared, form.outer_block // max(form.block, 1))
            params[name] = qarray.assemble(arrays[name], {"scale": arrays[outer]}, notes)
    notes = noted(values, partial, form.block)
    return qarray.assemble(values, params, notes, has_six_bits=form.dtype == "int6")


@jax.jit
def _unpack(w: Packed) -> Any:
    _ = w.shape  # This checks the leaves.
    parts: list[Any] = [_unpack_part(*part, w.format) for part in parts_of(w)]
    return join(parts)


def _cuts(w: jax.Array | QArray) -> dict[str, Cut]:
    """Its parameters, in the order of the leaves. All their blocks count values of w."""
    if not isinstance(w, QArray):
        return {}
    cuts, partial = {}, qarray.partial_of(w)
    for name, x in qarray.params_of(w).items():
        block = blocks.sizes(w.shape, x.shape, partial)
        cuts[name] = Cut(x.values if isinstance(x, QArray) else x, block)
        if isinstance(x, QArray):
            outer = (
                size if own == 1 and size != 0 else inner * times
                for size, own, inner, times in zip(
                    w.shape, x.scale.shape, block, x.block, strict=True
                )
            )
            cuts[f"outer_{name}"] = Cut(x.scale, tuple(outer))
    return {name: cuts[name] for name in PARAMS if name in cuts}


def _block_along_k(cuts: dict[str, Cut], k: int, k_axis: int, *, outer: bool) -> int:
    """The longest block in which the inner or the outer parameters are constant. 0 means all K."""
    sizes = (x.block[k_axis] for name, x in cuts.items() if name.startswith("outer") == outer)
    return math.gcd(*(size for size in sizes if size != k and k != 0))


def _dtypes(parts: Sequence[dict[str, Cut]], element: str, is_released: bool) -> dict[str, str]:
    """Those of the packed parameters. `is_released` means that 0.1.0 could pack these weights."""
    dtypes = {}
    for name in parts[0]:
        names = {cuts[name].array.dtype.name for cuts in parts}
        dtypes[name] = names.pop() if len(names) == 1 else _WIDE[name]
    # Programs that 0.1.0 exported expect int32 beside float32.
    if "zero_point" in dtypes and not (is_released and dtypes["scale"] == "float32"):
        dtypes["zero_point"] = "uint8" if element in UNSIGNED else "int8"
    return dtypes


def _format(
    parts: Sequence[jax.Array | QArray], transposed: bool, activations: str | None
) -> Format:
    w, all_cuts = parts[0], [_cuts(part) for part in parts]
    n_axis, k_axis = (-2, -1) if transposed else (-1, -2)
    n, k, cuts = w.shape[n_axis], w.shape[k_axis], all_cuts[0]
    element = qarray.element_of(w) if isinstance(w, QArray) else w.dtype.name
    further = tuple(name for name in cuts if name in PARAMS[2:])
    block, outer_block = (_block_along_k(cuts, k, k_axis, outer=x) for x in (False, True))

    check_blocks("pack", describe("w", w), {k} if block == 1 else set(), k, k_axis)
    if block % (steps := unit_of(element).steps) != 0:
        if block < k:
            raise ValueError(
                f"pack: the blocks of {describe('w', w)} with "
                f"{describe('scale', cuts['scale'].array)} must be multiples of {steps}, and not "
                f"{block}. Quantise it with another block."
            )
        block = 0
    is_partial = any(size and k % size for size in (block, outer_block))
    is_version_1 = not (further or is_partial or element in _ELEMENTS_OF_VERSION_2)
    quantizes_blocks = activations is not None and bool(
        block or "offset" in cuts or element not in BYTES
    )
    dtypes = _dtypes(all_cuts, element, is_version_1 and not quantizes_blocks)
    columns = tuple(max(x.block[n_axis], 1) for x in cuts.values())
    padding = codec.padding_of((n, k), element)
    return Format(
        dtype=element,
        uneven=(n if padding[0] else 0, k if padding[1] or is_partial else 0),
        columns=columns,
        transposed=transposed,
        activations=activations,
        quantizes_blocks=quantizes_blocks,
        dtypes=() if dtypes.items() <= _WIDE.items() else tuple(dtypes.values()),
        uneven_columns=n if any(n % x for x in columns) else 0,
        further=further,
        block=0 if is_version_1 else block,
        outer_block=outer_block,
    )


@functools.partial(jax.jit, static_argnums=1)
def _pack_part(w: jax.Array | QArray, form: Format) -> tuple[jax.Array, Params]:
    values, cuts = w.values if isinstance(w, QArray) else w, _cuts(w)
    if not form.transposed:
        values = values.mT
        cuts = {
            name: Cut(x.mT, (*block[:-2], block[-1], block[-2]))
            for name, (x, block) in cuts.items()
        }
    k, dtypes = values.shape[-1], dict(zip(cuts, form.dtypes, strict=False))
    params = {}
    for name, (x, block) in cuts.items():
        steps = _block_along_k(cuts, k, -1, outer=name.startswith("outer"))
        # With all the leading axes and all the columns, so that all leaves are split alike.
        shape: Shape = (*values.shape[:-1], blocks.count(k, steps) if steps else 1)
        times = (*block[:-1], block[-1] // max(steps, 1))
        spread = codec.spread(x.astype(dtypes.get(name, _WIDE[name])), shape, times)
        params[name] = codec.params_to_panels(spread)
    return codec.to_panels(codec.without_derivative("pack", values), form.dtype), params


def _check_part(w: jax.Array | QArray, activations: str | None) -> None:
    if w.ndim < 2:
        raise ValueError(f"pack: {describe('w', w)} must be a matrix, or a stack of them.")
    if any(map(jax.export.is_symbolic_dim, w.shape[-2:])):
        raise ValueError(f"pack: {describe('w', w)} needs a fixed K and N. Pack before exporting.")
    if not isinstance(w, QArray) and w.dtype.name not in _PLAIN:
        raise TypeError(
            f"pack: {describe('w', w)} must be a QArray, or one of {', '.join(_PLAIN)}."
        )
    if activations and not (isinstance(w, QArray) and jnp.issubdtype(w.dtype, jnp.integer)):
        raise ValueError(
            f"pack: activations={activations} needs weights that are quantised to integers, and "
            f"not this {describe('w', w)}. Pass jax_gemm.quantize(w)."
        )
    if isinstance(w, QArray) and qarray.element_of(w) == "int6" and is_concrete(w.values):
        values = np.asarray(w.values)
        if values.min(initial=0) < -32 or values.max(initial=0) > 31:
            raise ValueError(
                f"pack: {describe('w', w)} came with values of 6 bits, but now spans "
                f"{values.min()} to {values.max()}. Make a new QArray of its leaves."
            )


def _likeness(w: jax.Array | QArray) -> object:
    """What gate and up must agree on. Their scales may differ in dtype, unless they are inner."""
    cuts = _cuts(w)
    params = (
        (name, x.shape, block, f"outer_{name}" in cuts and x.dtype.name)
        for name, (x, block) in cuts.items()
    )
    return qarray.element_of(w) if isinstance(w, QArray) else w.dtype.name, w.shape, *params


def pack(
    w: ArrayLike | QArray | Gated,
    *,
    transpose_b: bool = False,
    activations: DTypeLike | None = None,
) -> Packed:
    """Lays out constant weights once, so that a CPU need not do it in every call.

    The result goes wherever our products and layers take a weight, and needs no `transpose_b`
    there. The gradient with respect to x works; `pack` itself has none.

    Args:
      w: `[..., K, N]` in float32, bfloat16 or float16; a `QArray`; or a `Gated` pair of either.
        Plain int8 or uint8 is for `integer_matmul`.
      transpose_b: whether `w` is stored `[..., N, K]`.
      activations: with `jnp.int8` (or `jnp.uint8`, which gives the same results), each call
        quantises x, and multiplies integers. Its rows are quantised whole for int8 or uint8
        weights without blocks along K or an offset, and otherwise in the weights' blocks.

    >>> w = jg.pack(jg.quantize(jnp.full((4, 2), 127.0)), activations=jnp.int8)
    >>> jg.matmul(jnp.array([0.0, 255.0, 0.9, 0.2]), w).round().tolist()
    [32512.0, 32512.0]
    """
    name = None if activations is None else jnp.dtype(activations).name
    if name not in (None, *BYTES):
        raise TypeError(f"pack: activations must be jnp.int8, jnp.uint8 or None, and not {name}.")
    if not all(isinstance(x, QArray | jax.Array | np.ndarray) for x in split(w) or (w,)):
        raise TypeError(
            f"pack: w must be an array, a QArray or a Gated pair of them, but is "
            f"{jax.tree.structure(w) if isinstance(w, Gated) else type(w).__name__}."
        )
    parts = [qarray.rechecked(x) if isinstance(x, QArray) else jnp.asarray(x) for x in split(w)]
    for part in parts:
        _check_part(part, name)
    if len(set(map(_likeness, parts))) > 1:
        raise ValueError(
            f"pack: {describe('w.gate', parts[0])} and {describe('w.up', parts[1])} must have one "
            "shape and dtype, and be quantised alike."
        )
    form = _format(parts, bool(transpose_b), name)
    # The layout is the same for any activations, and so is the program that makes it.
    layout = form._replace(activations=None, quantizes_blocks=False)
    panels, params = zip(*(_pack_part(part, layout) for part in parts), strict=True)
    leaves = (
        join([own[x] for own in params]) if x in params[0] else None
        for x in (PARAMS[:2] if form.version == 1 else PARAMS)
    )
    return Packed.unchecked(join(panels), *leaves, form)
