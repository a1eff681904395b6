"""Which CUDA kernel a grouped product takes, seen through the host double."""

import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.cuda.cublaslt_test import launches
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate

PLAIN, SUM = "grouped plain kernel", "grouped sum kernel"


def tensor_core(rows):
    return f"grouped {rows}x128 tensor-core kernel"


class GroupedRouteTest(backends.BackendTest):
    def operands(self, dtype, k=200, n=136, gated=False):
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        self.sizes = np.array([130, 0, 1, 18])
        return (
            random(False, 160, k),
            random(gated, 4, k, n),
            random(gated, 4, n),
            random(False, 160, n),
        )

    @parameterized.product(
        backend=("host-sm80", "cuda-sm80"),
        dtype=oracle.DTYPES,
        avg_m=(1, 40, 100),
        backwards=(False, True),
    )
    def test_every_tile_and_layout_in_both_orders_of_threads(
        self, backend, dtype, avg_m, backwards
    ):
        self.use(backend)
        if backend == "host-sm80":
            self.host.configure(self.host.Refuse.nothing, backwards, 80)
        # More stages of K than the pipeline holds. With these values TF32 loses nothing.
        x, w, bias, ct = (a.astype(dtype) for a in self.operands("bfloat16", k=392))
        config = jg.Config("cuda", avg_m=avg_m, avg_k=392 if avg_m == 100 else 64, sm_count=1)
        layer = functools.partial(jg.ragged_dot, precision="default", config=config)
        y, pull = jax.vjp(lambda x, w, b: layer(x, w, self.sizes, bias=b), x, w, bias)
        assert_accurate(y, oracle.ragged_dot(x, w, self.sizes, bias))
        for found, pair in zip(
            pull(ct), oracle.ragged_gradients(x, w, self.sizes, ct), strict=True
        ):
            assert_accurate(found, pair)
        if backend == "host-sm80":
            rows = {1: (16, 16, 64), 40: (64, 64, 64), 100: (128, 128, 128)}[avg_m]
            expected = {tensor_core(r): rows.count(r) for r in rows}
            self.assertEqual(launches(self.record()), {**expected, SUM: 1})

    @parameterized.parameters("host-sm80", "cuda-sm80")
    def test_float32_is_rounded_to_tf32_unless_the_precision_is_highest(self, backend):
        self.use(backend)
        x, w = np.full((4, 8), 1 + 3 * 2.0**-12, "float32"), np.ones((1, 8, 4), "float32")
        for precision, element in (("default", 1 + 2.0**-10), ("highest", x[0, 0])):
            np.testing.assert_array_equal(
                self.ragged_dot(x, w, [4], precision=precision), 8 * element
            )

    @parameterized.parameters(
        ("sm80", "bfloat16", {}, {}, [tensor_core(64)]),
        ("sm80", "float32", {}, {}, [PLAIN]),
        ("sm80", "bfloat16", {"k": 20}, {}, [PLAIN]),
        ("sm80", "bfloat16", {"n": 20}, {}, [PLAIN]),
        ("sm75", "bfloat16", {}, {}, [PLAIN]),
        ("sm90", "bfloat16", {}, {}, ["128x256 wgmma kernel"]),
        ("sm90", "float16", {"gated": True}, {"max_workspace": 0}, ["128x128 wgmma kernel"]),
        ("sm90", "bfloat16", {}, {"avg_n": 100}, ["128x128 wgmma kernel"]),
        ("sm90", "bfloat16", {}, {"avg_m": 4}, [tensor_core(16)]),
        ("sm90", "bfloat16", {"n": 20}, {}, [PLAIN]),
    )
    def test_routes(self, gpu, dtype, shape, hints, expected):
        self.use(f"host-{gpu}")
        x, w, bias, _ = self.operands(dtype, **shape)
        config = jg.Config("cuda", sm_count=4, **hints)
        layer = functools.partial(jg.ragged_dot, bias=bias, activation="silu", config=config)
        assert_accurate(layer(x, w, self.sizes), oracle.ragged_dot(x, w, self.sizes, bias, "silu"))
        self.assertCountEqual(launches(self.record()), expected)
        if gpu != "sm75":
            (gemm,) = jg.explain(layer, x, w, self.sizes)
            self.assertIn(expected[-1].removesuffix(" kernel"), gemm.kernel)

    def test_without_wgmma_sm90_takes_the_tensor_core_kernel(self):
        self.use("host-sm90")
        self.host.enable_wgmma(False)
        x, w, _, _ = self.operands("bfloat16", k=16, n=24)
        layer = functools.partial(jg.ragged_dot, config=jg.Config("cuda", sm_count=4))
        assert_accurate(layer(x, w, self.sizes), oracle.ragged_dot(x, w, self.sizes))
        (name,) = launches(self.record())
        self.assertEndsWith(name, "tensor-core kernel")
