"""The quantisers of the recipes, on our kernels and on XLA, to the bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jax_gemm._src.core.quantizer import quantizer_of
from jax_gemm._src.core.recipes import Recipe
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.primitive import quantize as quantize_lib
from tests.support import backends, oracle, recipe_oracle, required
from tests.support.recipe_oracle import RECIPES

LINES, STEPS = 0, 1
BACKENDS = (*backends.CPU, "host-nothing", "cuda", "xla")


def quantized(config, recipe, part, x, transposed=False):
    """The values, scales and meaning of `[lines, steps]`, which may be given transposed."""
    axes = (STEPS, LINES) if transposed else (LINES, STEPS)
    parts = (part, *(other for other in ("x", "w", "dy") if other != part))
    spec = GemmSpec(axes, (STEPS,), (LINES,), x.dtype, None, config, recipe=Recipe(recipe, parts))
    quantizer = quantizer_of(spec, "a", dict(enumerate(x.shape)))

    def run(x):
        found = quantize_lib.quantize(quantizer, x, ())
        return *found, quantize_lib.dequantize(quantizer, jax.typeof(x), found, ())

    lowered = jax.jit(run).lower(given := np.ascontiguousarray(x.T) if transposed else x)
    assert (f"jax_gemm_{config.backend}_quantize" in lowered.as_text()) == (config.backend != "xla")
    values, scale, floats = map(np.asarray, lowered.compile()(given))
    return values, scale, floats.T if transposed else floats


def hard_cases(grid):
    """Every element, every tie between two of them, and the floats on both sides of each tie."""
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    cases = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([cases, -cases]).astype(np.float32)


class QuantizationTest(backends.BackendTest):
    @parameterized.product(
        [
            {"recipe": "fp8", "part": "x"},
            {"recipe": "fp8", "part": "dy"},
            {"recipe": "int8", "part": "w"},
        ],
        backend=BACKENDS,
    )
    def test_every_tie_goes_to_the_even_element(self, backend, recipe, part):
        self.use(backend, must_run=False)
        grid = recipe_oracle.grid_of(recipe, part)
        x = np.stack([hard_cases(grid)] * 2)
        for transposed in (False, True):
            values, scale, _ = quantized(self.config, recipe, part, x, transposed)
            np.testing.assert_array_equal(scale, 1)
            np.testing.assert_array_equal(
                oracle.wide(values), recipe_oracle.nearest(oracle.wide(x), grid)
            )

    @parameterized.product(backend=BACKENDS, recipe=RECIPES)
    def test_edges_of_every_tile_and_scales_of_every_size(self, backend, recipe):
        self.use(backend, must_run=False)
        random = oracle.Random()
        for shape, dtype, transposed in (
            ((131, 531), "float32", False),
            ((531, 131), "bfloat16", True),
            ((3, 5), "float16", True),
            ((136, 144), "bfloat16", recipe in ("fp8", "mxfp8")),
        ):
            powers = random.generator.integers(-135, 120, shape[0]) if dtype != "float16" else 0
            x = (random(*shape).T * 2.0**powers).T
            x = np.where(abs(x) < 2.0**-125, 0, x).astype(jnp.dtype(dtype))
            _, _, floats = quantized(self.config, recipe, "w", x, transposed)
            expected = recipe_oracle.rounded(x, recipe, "w")
            np.testing.assert_allclose(floats, expected, rtol=2.0**-24, atol=2.0**-126)


class TorchaoTest(backends.BackendTest):
    """torchao's quantisers, which share no code with ours or with the oracle."""

    def setUp(self):
        super().setUp()
        self.torch = required.import_or_skip("torch")
        required.import_or_skip("torchao")
        random = oracle.Random()
        self.x = random(256, 384) * np.float32(2) ** random.generator.integers(-12, 12, (256, 1))
        self.x = self.x.astype(np.float32)

    def check(self, recipe, part, values, scale):
        for backend in ("cpu", "xla"):
            self.use(backend, must_run=False)
            ours, our_scale, _ = quantized(self.config, recipe, part, self.x)
            np.testing.assert_array_equal(our_scale.T.ravel(), scale.float().numpy().ravel())
            np.testing.assert_array_equal(oracle.wide(ours), values.float().numpy())

    def test_mxfp8(self):
        from torchao.prototype.mx_formats import config, mx_tensor

        rounds_up = config.ScaleCalculationMode.RCEIL
        scale, values = mx_tensor.to_mx(
            self.torch.from_numpy(self.x), self.torch.float8_e4m3fn, 32, rounds_up
        )
        self.check("mxfp8", "x", values, scale)

    def small_floats(self, dtype, block, power_of_two=False):
        from torchao.quantization import quant_primitives as primitives

        x = self.torch.from_numpy(self.x)
        scale = primitives._choose_scale_float8(x, block, dtype)
        if power_of_two:
            scale = self.torch.exp2(self.torch.ceil(self.torch.log2(scale.double()))).float()
        return primitives._quantize_affine_float8(x, scale, dtype), scale

    @parameterized.parameters(("x", "float8_e4m3fn"), ("dy", "float8_e5m2"))
    def test_fp8(self, part, dtype):
        self.check("fp8", part, *self.small_floats(getattr(self.torch, dtype), self.x.shape))

    @parameterized.parameters(("x", 1), ("w", 128))
    def test_fp8_block(self, part, lines):
        values, scale = self.small_floats(self.torch.float8_e4m3fn, [lines, 128], True)
        self.check("fp8_block", part, values, scale.repeat_interleave(lines, 0))

    def test_int8(self):
        from torchao.quantization import quant_primitives as primitives

        x, row = self.torch.from_numpy(self.x), (1, self.x.shape[1])
        limits = functools.partial(dict, quant_min=-127, quant_max=127)
        scale, zero = primitives.choose_qparams_affine(
            x, primitives.MappingType.SYMMETRIC, row, self.torch.int8, eps=0.0, **limits()
        )
        values = primitives.quantize_affine(x, row, scale, zero, self.torch.int8, **limits())
        self.check("int8", "x", values, scale)
