// A route is tested on every sample that it takes. Between them the samples must reach every route
// and each of our kernels, which tests/cuda/known_answers_test.py checks.
#include "cuda/stages/samples.h"

namespace jax_gemm::cuda {
namespace {

using enum DType;
using Finish = SampleEpilogue;
using Scales = SampleScales;

// clang-format off
constexpr Sample kSamples[] = {
    // Its K goes round the stages of every pipeline.
    {.name = "a deep product", .a = kBF16, .b = kBF16, .out = kBF16, .m = 136, .n = 24, .k = 456},
    {.name = "a layer", .a = kF16, .b = kF16, .out = kF16, .epilogue = Finish::kLayer,
     .b_along_k = true},
    {.name = "a gated layer", .a = kBF16, .b = kBF16, .out = kBF16, .epilogue = Finish::kGated,
     .m = 40, .n = 104, .k = 40, .sm_count = 2},
    {.name = "a derivative", .a = kBF16, .b = kBF16, .out = kBF16, .epilogue = Finish::kDerivative,
     .b_along_k = true},
    {.name = "few rows", .a = kBF16, .b = kBF16, .out = kF32, .m = 3, .n = 24, .k = 2056},
    {.name = "a float32 layer", .a = kF32, .b = kF32, .out = kF32, .epilogue = Finish::kBias},
    {.name = "a weight gradient", .a = kF32, .b = kF32, .out = kF32,
     .epilogue = Finish::kOperandSum, .m = 8, .n = 24, .k = 2056},
    {.name = "a float64 layer", .a = kF64, .b = kF64, .out = kF64, .epilogue = Finish::kBias,
     .k = 24},
    {.name = "a complex product", .a = kC64, .b = kC64, .out = kC64, .k = 24},

    {.name = "a grouped layer", .a = kBF16, .b = kBF16, .out = kBF16, .ragged = Ragged::kM,
     .epilogue = Finish::kLayer, .m = 200, .n = 24, .k = 72, .avg_m = 100, .sm_count = 1},
    {.name = "a grouped gated layer", .a = kF16, .b = kF16, .out = kF16, .ragged = Ragged::kM,
     .epilogue = Finish::kGated, .b_along_k = true, .n = 104, .k = 40, .avg_m = 40, .sm_count = 2},
    {.name = "small groups", .a = kBF16, .b = kBF16, .out = kBF16, .ragged = Ragged::kM,
     .m = 12, .n = 24, .k = 1032},
    {.name = "float32 groups", .a = kF32, .b = kF32, .out = kF32, .ragged = Ragged::kM, .k = 40},
    {.name = "complex groups", .a = kC64, .b = kC64, .out = kC64, .ragged = Ragged::kM, .k = 24},
    {.name = "a ragged K", .a = kBF16, .b = kBF16, .out = kBF16, .ragged = Ragged::kK, .k = 200},
    {.name = "a grouped weight gradient", .a = kF16, .b = kF16, .out = kF32, .ragged = Ragged::kK,
     .epilogue = Finish::kOperandSum},

    {.name = "indexed rows", .a = kBF16, .b = kBF16, .out = kBF16, .indexed = Indexed::kA,
     .ragged = Ragged::kM, .epilogue = Finish::kGated, .m = 200, .n = 24, .k = 456, .avg_m = 100,
     .sm_count = 2},
    {.name = "indexed steps of a", .a = kF16, .b = kF16, .out = kF32, .indexed = Indexed::kA,
     .ragged = Ragged::kK, .n = 24, .k = 200},
    {.name = "indexed steps of b", .a = kBF16, .b = kBF16, .out = kF32, .indexed = Indexed::kB,
     .ragged = Ragged::kK, .m = 24, .n = 136, .k = 200, .sm_count = 2},

    {.name = "int8 weights", .a = kBF16, .b = kS8, .out = kBF16, .epilogue = Finish::kBias,
     .scales = Scales::kPerLine},
    {.name = "packed int4 blocks", .a = kF16, .b = kS4, .out = kF16, .scales = Scales::kBlocks,
     .is_packed = true},
    {.name = "float32 by uint8 blocks", .a = kF32, .b = kU8, .out = kF32, .scales = Scales::kBlocks,
     .has_zero_points = true},
    {.name = "few rows by packed int8", .a = kBF16, .b = kS8, .out = kBF16,
     .scales = Scales::kPerLine, .is_packed = true, .m = 3, .n = 24, .k = 2048},
    {.name = "grouped int4 blocks", .a = kBF16, .b = kS4, .out = kBF16, .ragged = Ragged::kM,
     .epilogue = Finish::kGated, .scales = Scales::kBlocks, .is_packed = true, .avg_m = 40},
    {.name = "many rows by uint8 blocks", .a = kBF16, .b = kU8, .out = kF32,
     .scales = Scales::kBlocks, .has_zero_points = true, .b_along_k = true, .m = 136, .n = 16,
     .k = 224},
    {.name = "fp8 weights", .a = kBF16, .b = kE4M3, .out = kF32, .scales = Scales::kBlocks,
     .is_packed = true, .m = 12, .n = 24},
    {.name = "two levels of scales and offsets", .a = kBF16, .b = kU4, .out = kF32,
     .scales = Scales::kBlocks, .is_packed = true,
     .blocks = {.scale_type = kU8, .has_offsets = true, .outer_type = kF16}, .m = 9, .n = 24,
     .k = 168},
    {.name = "6-bit weights", .a = kF16, .b = kS6, .out = kF32, .scales = Scales::kBlocks,
     .is_packed = true, .blocks = {.steps = 16, .scale_type = kS8, .outer_type = kF32}, .m = 36,
     .n = 16, .k = 80},
    {.name = "grouped fp4 blocks", .a = kBF16, .b = kE2M1, .out = kBF16, .ragged = Ragged::kM,
     .epilogue = Finish::kGated, .scales = Scales::kBlocks, .is_packed = true,
     .blocks = {.scale_type = kE8M0}, .m = 16, .n = 24},
    {.name = "float32 by fp4 blocks", .a = kF32, .b = kE2M1, .out = kF32, .scales = Scales::kBlocks,
     .is_packed = true, .blocks = {.steps = 16, .scale_type = kE4M3}, .m = 2, .n = 24, .k = 44},
    {.name = "few rows in int8 blocks", .a = kBF16, .b = kS4, .out = kF32,
     .scales = Scales::kBlocks, .is_packed = true, .blocks = {.scale_type = kBF16},
     .quantizes_a = true, .m = 1, .n = 24, .k = 4136, .sm_count = 1},
    {.name = "many rows in int8 blocks", .a = kF32, .b = kU4, .out = kF32,
     .scales = Scales::kBlocks, .has_zero_points = true, .is_packed = true,
     .blocks = {.steps = 48, .scale_type = kF16, .zero_point_type = kU8, .has_offsets = true},
     .quantizes_a = true, .m = 18, .n = 16, .k = 120},
    {.name = "dynamic int8", .a = kBF16, .b = kS8, .out = kF32, .epilogue = Finish::kBias,
     .scales = Scales::kPerLine, .is_packed = true, .quantizes_a = true, .m = 3, .n = 24},
    {.name = "integers", .a = kS8, .b = kS8, .out = kS32, .b_along_k = true},
    {.name = "fp8 with two scales", .a = kE4M3, .b = kE4M3, .out = kBF16,
     .scales = Scales::kPerTensor, .b_along_k = true},
    {.name = "fp8 with scales for each line", .a = kE4M3, .b = kE5M2, .out = kF32,
     .scales = Scales::kPerLine, .b_along_k = true},
    {.name = "a gated fp8 layer", .a = kE4M3, .b = kE4M3, .out = kBF16, .epilogue = Finish::kGated,
     .scales = Scales::kPerLine, .b_along_k = true, .m = 40, .n = 72, .k = 48},
    {.name = "an fp8 derivative", .a = kE5M2, .b = kE4M3, .out = kBF16,
     .epilogue = Finish::kDerivative, .scales = Scales::kPerTensor, .b_along_k = true, .n = 24,
     .k = 48},
    {.name = "deep fp8 blocks", .a = kE4M3, .b = kE4M3, .out = kF32, .scales = Scales::kFp8Blocks,
     .b_along_k = true, .blocks = {.steps = 128}, .m = 20, .n = 16, .k = 896},
    {.name = "MX blocks", .a = kE4M3, .b = kE4M3, .out = kBF16, .scales = Scales::kFp8Blocks,
     .b_along_k = true, .m = 136, .n = 16, .k = 160},
    {.name = "grouped fp8 blocks", .a = kE4M3, .b = kE4M3, .out = kBF16, .ragged = Ragged::kM,
     .epilogue = Finish::kLayer, .scales = Scales::kFp8Blocks, .b_along_k = true,
     .blocks = {.steps = 128}, .m = 40, .n = 24, .k = 256, .avg_m = 40},
    {.name = "a ragged K of fp8", .a = kE4M3, .b = kE5M2, .out = kF32, .ragged = Ragged::kK,
     .scales = Scales::kPerTensor, .b_along_k = true, .n = 72, .k = 208},
};
// clang-format on

}  // namespace

std::span<const Sample> Samples() { return kSamples; }

}  // namespace jax_gemm::cuda
