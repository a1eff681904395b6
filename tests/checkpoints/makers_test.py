"""`jg.formats` against the packages that define the formats. A test skips without its own."""

import importlib.util
import sys
import types
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.checkpoints import encoders
from tests.checkpoints.encoders import assert_exact, layer
from tests.support.oracle import Random
from tests.support.required import import_or_skip

_SMALL_FLOATS = ("bfloat16", "float8_e4m3fn")


def to_numpy(tensor):
    torch, name = import_or_skip("torch"), str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.detach().contiguous()
    if name in _SMALL_FLOATS:
        return tensor.view(torch.uint8).numpy().view(jnp.dtype(name))
    return tensor.numpy()


def to_torch(array):
    torch, array = import_or_skip("torch"), np.array(array, order="C")
    if array.dtype.name in _SMALL_FLOATS:
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


class GgufTest(parameterized.TestCase):
    @parameterized.parameters(*encoders.GGUF_KINDS)
    def test_reads_what_gguf_reads(self, name):
        gguf = import_or_skip("gguf")
        kind, data = gguf.GGMLQuantizationType[name], layer(f"gguf {name}").arrays["data"]
        assert_exact(jg.formats.from_gguf(data, kind), gguf.dequantize(data, kind))

    @parameterized.parameters("Q4_0", "Q4_1", "Q8_0", "MXFP4")
    def test_reads_what_gguf_writes(self, name):
        gguf, w = import_or_skip("gguf"), Random()(2, 32, 512)
        w[0, 0, :32] = 0
        kind = gguf.GGMLQuantizationType[name]
        data = gguf.quantize(w, kind)
        assert_exact(jg.formats.from_gguf(data, kind), gguf.dequantize(data, kind))


class GptqAndAwqTest(parameterized.TestCase):
    def linear_and_parameters(self, bits, g_idx):
        """A layer that the scales and zero points, `[N, groups]`, quantise without loss."""
        torch, rng = import_or_skip("torch"), np.random.default_rng(0)
        shape = (64, g_idx.max() + 1)
        scales, zeros = encoders.scales(rng, shape).astype("f4"), rng.integers(0, 2**bits, shape)
        codes = rng.integers(0, 2**bits, (64, len(g_idx)))
        weights = np.float32((codes - zeros[:, g_idx]) * scales[:, g_idx])
        linear = torch.nn.Linear(len(g_idx), 64, bias=False)
        linear.weight.data = to_torch(weights)
        return weights, linear, to_torch(scales), to_torch(np.float32(zeros))

    @parameterized.product(bits=(4, 8), version=("gptq", "gptq_v2"), desc_act=(False, True))
    def test_reads_what_gptqmodel_writes(self, bits, version, desc_act):
        kernel = import_or_skip("gptqmodel.nn_modules.qlinear.torch").TorchLinear
        g_idx = np.arange(320, dtype=np.int32) // 128
        g_idx = np.random.default_rng(0).permutation(g_idx) if desc_act else g_idx
        weights, *inputs = self.linear_and_parameters(bits, g_idx)
        packed = kernel(bits, 128, sym=False, desc_act=desc_act, in_features=320, out_features=64)
        packed.pack_original(*inputs, to_torch(g_idx))
        if version == "gptq":
            convert = import_or_skip("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module
            convert(packed, import_or_skip("gptqmodel").QuantizeConfig(bits=bits))
        arrays = {name: to_numpy(x) for name, x in packed.state_dict().items()}
        q = jg.formats.from_gptq(**arrays, checkpoint_format=version, reorder=desc_act)
        assert_exact(q, weights[:, np.argsort(g_idx, stable=True)])

    def test_reads_what_autoawq_writes(self):
        # The package's __init__ imports models that today's Transformers no longer has.
        if (spec := importlib.util.find_spec("awq")) is None:
            import_or_skip("awq")
        weights, linear, scales, zeros = self.linear_and_parameters(4, np.arange(256) // 64)
        package = types.ModuleType("awq")
        package.__path__ = spec.submodule_search_locations
        import_or_skip("accelerate")
        with mock.patch.dict(sys.modules, awq=package):
            kernel = import_or_skip("awq.modules.linear.gemm").WQLinear_GEMM
        packed = kernel.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        arrays = {name: to_numpy(x) for name, x in packed.state_dict().items()}
        assert_exact(jg.formats.from_awq(**arrays), weights)


class CompressedTensorsTest(parameterized.TestCase):
    def compress(self, form, shape, **options):
        """Returns a layer's arrays, and the float32 weights that the package reads from them."""
        quantization = import_or_skip("compressed_tensors.quantization")
        compressors, torch = import_or_skip("compressed_tensors.compressors"), sys.modules["torch"]
        compressor = compressors.BaseCompressor.get_value_from_registry(form)
        args = quantization.QuantizationArgs(**options)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
        rng, (n, k) = np.random.default_rng(0), shape
        rows, steps = args.block_structure or (1, args.group_size or k)
        count = (1,) if args.strategy == "tensor" else (-(-n // rows), -(-k // steps))
        state = {"weight": Random()(*shape), "weight_scale": 2.0 ** rng.integers(-5, 0, count)}
        if not form.startswith("mx"):
            state["weight_scale"] *= rng.integers(8, 16, count) / 8
        state["weight_scale"] = np.float32(state["weight_scale"])
        if not args.symmetric:
            state["weight_zero_point"] = rng.integers(-8, 8, count, np.int8)
        if form.startswith("nvfp4"):
            state["weight_global_scale"] = np.float32([0.3])
        with torch.no_grad():
            stored = compressor.compress({k: to_torch(x) for k, x in state.items()}, scheme)
            weights = compressor.decompress(stored, scheme)["weight"].float()
        return {name: to_numpy(x) for name, x in stored.items()}, to_numpy(weights)

    @parameterized.product(
        (
            {"form": "pack-quantized", "num_bits": 4},
            {"form": "pack-quantized", "num_bits": 8},
            {"form": "int-quantized", "num_bits": 8},
        ),
        strategy=("tensor", "channel", "group"),
        symmetric=(True, False),
    )
    def test_integers(self, form, **options):
        options["group_size"] = 32 if options["strategy"] == "group" else None
        arrays, weights = self.compress(form, (20, 128), **options)
        assert_exact(jg.formats.from_compressed_tensors(**arrays), weights)

    @parameterized.parameters(
        ("float-quantized", {"num_bits": 8, "strategy": "tensor"}),
        ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("mxfp8-quantized", {"num_bits": 8, "strategy": "group", "group_size": 32}),
        ("mxfp4-pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
    )
    def test_floats(self, form, options):
        arrays, weights = self.compress(form, (20, 128), type="float", **options)
        assert_exact(jg.formats.from_compressed_tensors(**arrays), weights)

    def test_nvfp4(self):
        options = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        arrays, weights = self.compress("nvfp4-pack-quantized", (20, 128), **options)
        ours = jg.formats.from_compressed_tensors(**arrays).dequantize()
        # The package rounds its result to bfloat16.
        np.testing.assert_array_equal(np.float32(ours.astype(jnp.bfloat16)), weights)

    def test_partial_tiles_of_fp8(self):
        tiles = {"block_structure": [128, 128]}
        options = {"num_bits": 8, "type": "float", "strategy": "block", **tiles}
        arrays, weights = self.compress("float-quantized", (130, 200), **options)
        assert_exact(jg.formats.from_compressed_tensors(**arrays, **tiles), weights)
        assert_exact(jg.formats.from_block_fp8(arrays["weight"], arrays["weight_scale"]), weights)


class TransformersTest(parameterized.TestCase):
    def test_gpt_oss(self):
        torch, stored = import_or_skip("torch"), layer("gpt-oss")
        convert = import_or_skip("transformers.integrations.mxfp4").convert_moe_packed_tensors
        weights = convert(*map(to_torch, stored.arrays.values()), dtype=torch.float32)
        assert_exact(stored.convert(), to_numpy(weights).mT)

    def test_block_fp8(self):
        import_or_skip("torch")
        stored = layer("block fp8", (256, 384))
        reader = import_or_skip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
        weights = reader.convert({name: to_torch(x) for name, x in stored.arrays.items()})
        assert_exact(stored.convert(), to_numpy(weights["weight"]))
