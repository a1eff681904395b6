"""The table of dtypes, and the formats of a spec."""

import pathlib
import re

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.core import dtypes
from jax_gemm._src.core.formats import Formats, OperandFormat, Scaling
from jax_gemm._src.core.spec import GemmSpec

HEADER = pathlib.Path(__file__).parents[2] / "ffi/core/dtype.h"


class DtypeTableTest(parameterized.TestCase):
    def test_it_has_the_rows_of_the_table_in_cpp(self):
        source = HEADER.read_text()
        numbers = dict(re.findall(r"(k\w+) = (\d+),", source))
        rows = re.findall(
            r'case DType::(k\w+):\s+return \{\.name = "(\w+)", \.bits = (\d+), '
            r"\.kind = DTypeKind::k(\w+)\}",
            source,
        )
        in_cpp = {
            name: (int(numbers[enumerator]), int(bits), kind.upper())
            for enumerator, name, bits, kind in rows
        }
        in_python = {
            name: (x.number, x.bits, x.kind.name.replace("_", ""))
            for name, x in dtypes.TRAITS.items()
        }
        self.assertEqual(in_python, in_cpp)

    @parameterized.parameters(name for name in dtypes.TRAITS if name != "int6")
    def test_a_row_agrees_with_numpy(self, name):
        traits, dtype, kind = dtypes.TRAITS[name], jnp.dtype(name), dtypes.Kind
        family = {
            kind.SIGNED: jnp.signedinteger,
            kind.UNSIGNED: jnp.unsignedinteger,
            kind.COMPLEX: jnp.complexfloating,
        }.get(traits.kind, jnp.floating)
        self.assertTrue(jnp.issubdtype(dtype, family))
        bits = (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).bits
        self.assertEqual(traits.bits, 2 * bits if traits.kind is kind.COMPLEX else bits)


class FormatsTest(parameterized.TestCase):
    def test_formats_and_hints_follow_their_tensors_into_other_roles(self):
        m, k, n = range(3)
        weights = OperandFormat(np.dtype("int8"), scaling=Scaling.GIVEN, axes=(n,))
        config = jg.Config(avg_m=2, avg_k=3, avg_n=5)
        spec = GemmSpec(
            (m, k), (k, n), (m, n), np.dtype("float32"), None, config, formats=Formats(b=weights)
        )
        other = spec.rearranged(a="b", b="out", out="a")
        self.assertEqual((other.a, other.formats), ((k, n), Formats(a=weights)))
        self.assertEqual((other.operand_axes.a_scale, other.operand_axes.b_scale), (((n,),), ()))
        self.assertEqual(other.config, jg.Config(avg_m=3, avg_k=5, avg_n=2))
