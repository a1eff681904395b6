"""The classes that only jax_gemm constructs, under the names by which pickles store them."""

from jax_gemm._src.backends.explain import Explained, Explanation
from jax_gemm._src.core.pickling import publish as _publish
from jax_gemm._src.inference.packed_leaf import PackedLeaf
from jax_gemm._src.operands.packed import Format
from jax_gemm._src.operands.view import Layout, View

_publish(__name__, Explained, Explanation, Format, Layout, PackedLeaf, View)
