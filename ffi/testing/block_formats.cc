// Draws weights of each format as bits, and multiplies them in groups of every size that has a
// kernel of its own. A plain loop in double checks the result. Then some of the same rows go
// through dense products of other sizes, on other threads, and have to give the same bits.
#include "testing/block_formats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cpu/isa/list.h"
#include "testing/guarded.h"
#include "testing/run_on_threads.h"

#ifdef __x86_64__
namespace jax_gemm::cpu {
extern const Kernels kAvx512Kernels;
}
#endif

namespace jax_gemm::testing {
namespace {

using enum DType;

struct Format {
  DType element;
  int32_t block;
  int64_t depth;
  DType scale;
  std::optional<DType> zero_point = std::nullopt;
  std::optional<DType> offset = std::nullopt;
  std::optional<DType> outer_scale = std::nullopt;
  std::optional<DType> outer_offset = std::nullopt;
  int32_t outer_block = 0;
  bool gated = false;
};

// Most depths span several chunks. The first few formats are plain, which kernels/block_products.h
// explains, or nearly so. The others end in a partial block, and the odd ones in a partial word.
constexpr Format kFormats[] = {
    {.element = kS4, .block = 32, .depth = 1120, .scale = kBF16},
    {.element = kU4, .block = 96, .depth = 288, .scale = kF32},
    {.element = kS8, .block = 32, .depth = 544, .scale = kF16, .gated = true},
    {.element = kU8, .block = 64, .depth = 64, .scale = kBF16},
    {.element = kS4, .block = 32, .depth = 96, .scale = kE4M3},
    {.element = kS6, .block = 32, .depth = 96, .scale = kF16},
    {.element = kS8,
     .block = 32,
     .depth = 96,
     .scale = kS8,
     .outer_scale = kF32,
     .outer_block = 64},
    {.element = kS4, .block = 32, .depth = 1112, .scale = kF16},
    {.element = kS4, .block = 8, .depth = 301, .scale = kBF16, .gated = true},
    {.element = kS4, .block = 4096, .depth = 1301, .scale = kF32},
    {.element = kS4, .block = 24, .depth = 1064, .scale = kE4M3, .zero_point = kS8},
    {.element = kU4, .block = 128, .depth = 1096, .scale = kF16, .zero_point = kU8},
    {.element = kU4, .block = 32, .depth = 5, .scale = kF16, .offset = kF16},
    {.element = kU4,
     .block = 32,
     .depth = 1080,
     .scale = kU8,
     .offset = kU8,
     .outer_scale = kF16,
     .outer_offset = kBF16,
     .outer_block = 256,
     .gated = true},
    {.element = kU4,
     .block = 16,
     .depth = 600,
     .scale = kF32,
     .zero_point = kS32,
     .offset = kS8,
     .outer_offset = kF32,
     .outer_block = 48},
    {.element = kS6,
     .block = 16,
     .depth = 1072,
     .scale = kS8,
     .outer_scale = kF16,
     .outer_block = 256},
    {.element = kS6, .block = 48, .depth = 117, .scale = kBF16, .offset = kE4M3},
    {.element = kE2M1, .block = 32, .depth = 600, .scale = kE8M0, .gated = true},
    {.element = kE2M1,
     .block = 16,
     .depth = 75,
     .scale = kE4M3,
     .outer_scale = kF32,
     .outer_block = 80},
    {.element = kS8, .block = 32, .depth = 1100, .scale = kF16},
    {.element = kS8, .block = 4, .depth = 203, .scale = kF32, .zero_point = kS8},
    {.element = kU8,
     .block = 1200,
     .depth = 1300,
     .scale = kE8M0,
     .zero_point = kU8,
     .offset = kF32},
    {.element = kE4M3, .block = 128, .depth = 300, .scale = kBF16},
};

constexpr std::array<int32_t, 8> kSizes{1, 2, 3, 0, 4, 5, 11, 46};
constexpr int64_t kGroups = kSizes.size();
constexpr int64_t kRows = std::accumulate(kSizes.begin(), kSizes.end(), 0);
constexpr int64_t kLastGroup = kRows - kSizes.back();  // Its first row.
constexpr int64_t kCols = 83;
constexpr int64_t kPanels = CeilDiv(kCols, kPanel);

struct Number {
  uint32_t bits;
  double value;
};

// Any integer, or a float of moderate size. `pattern` has random bits.
Number NumberOf(DType dtype, uint32_t pattern) {
  const auto small_float = [&](int exponent_bits, int fraction_bits, uint32_t exponent) {
    const uint32_t fraction = pattern >> 3 & ((1U << fraction_bits) - 1);
    const uint32_t sign = pattern & 1U;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double magnitude = std::ldexp(fraction + (exponent > 0 ? 1U << fraction_bits : 0),
                                        Max(static_cast<int>(exponent), 1) - bias - fraction_bits);
    return Number{(sign << exponent_bits | exponent) << fraction_bits | fraction,
                  sign != 0 ? -magnitude : magnitude};
  };
  const uint32_t step = pattern >> 1 & 3U;
  if (dtype == kF32) return small_float(8, 23, 124 + step);
  if (dtype == kBF16) return small_float(8, 7, 124 + step);
  if (dtype == kF16) return small_float(5, 10, 12 + step);
  if (dtype == kE4M3) return small_float(4, 3, 3 * step);
  if (dtype == kE2M1) return small_float(2, 1, step);
  if (dtype == kE8M0) return {124 + step, std::ldexp(0.125, static_cast<int>(step))};
  if (dtype == kS32) return {pattern % 601 - 300, pattern % 601 - 300.0};
  const uint32_t count = 1U << BitsOf(dtype);
  const uint32_t rank = pattern % count;  // The pattern 0 is the least, and ~0 the greatest.
  if (dtype == kU4 || dtype == kU8) return {rank, static_cast<double>(rank)};
  return {dtype == kS6 ? rank : rank ^ count / 2, rank - count / 2.0};
}

// Numbers for [groups, columns, height], and their bits in panels.
struct Panels {
  Panels(DType type, int64_t rows, bool are_words, std::mt19937& random)
      : dtype(are_words ? kU32 : type),
        height(rows),
        shape{kGroups, kPanels, are_words ? PackedWords(type, rows) : rows, kPanel},
        bytes(kGroups * kPanels * shape[2] * kPanel * SizeOf(dtype)),
        values(kGroups * kCols * rows) {
    for (int64_t line = 0; line < kGroups * kCols; ++line) {
      const int64_t col = line % kCols;
      const int64_t first =
          (line / kCols * kPanels + col / kPanel) * shape[2] * kPanel + col % kPanel;
      const auto put = [&](int64_t word, int64_t bit, uint32_t bits) {
        std::byte* at = &bytes[(first + word * kPanel) * SizeOf(dtype)];
        for (int64_t i = 0; i < SizeOf(dtype); ++i)
          at[i] |= static_cast<std::byte>(bits << bit >> 8 * i);
      };
      for (int64_t k = 0; k < rows; ++k) {
        // Two columns have only the extreme elements, with which a sum could saturate.
        const auto pattern = static_cast<uint32_t>(are_words && col < 2 ? -col : random());
        const Number number = NumberOf(type, pattern);
        values[line * rows + k] = number.value;
        if (!are_words) {
          put(k, 0, number.bits);
        } else if (type == kS6) {
          put(k / 16 * 3 + k % 16 / 8, k % 8 * 4, number.bits & 15U);
          put(k / 16 * 3 + 2, k % 8 / 2 * 8 + k % 16 / 8 * 4 + k % 2 * 2, number.bits >> 4);
        } else {
          put(k / StepsPerWord(type), k % StepsPerWord(type) * BitsOf(type), number.bits);
        }
      }
    }
  }

  // All groups, or only the last.
  Buffer buffer(bool grouped) {
    if (grouped) return {bytes.data(), dtype, shape};
    return {&bytes[bytes.size() / kGroups * (kGroups - 1)], dtype, std::span(shape).subspan(1)};
  }

  DType dtype;
  int64_t height;
  std::array<int64_t, 4> shape;
  Guarded<std::byte> bytes;
  std::vector<double> values;
};

// Gate, up, or the only part of b.
struct Weights {
  Weights(const Format& format, std::mt19937& random) {
    const auto draw = [&](std::optional<DType> dtype, int64_t steps) -> std::optional<Panels> {
      if (!dtype) return std::nullopt;
      return Panels(*dtype, CeilDiv(format.depth, steps), steps == 1, random);
    };
    tensors = {draw(format.element, 1),
               draw(format.scale, format.block),
               draw(format.zero_point, format.block),
               draw(format.offset, format.block),
               draw(format.outer_scale, format.outer_block),
               draw(format.outer_offset, format.outer_block)};
    for (int64_t line = 0; line < kGroups * kCols; ++line) {
      for (int64_t k = 0; k < format.depth; ++k) {
        const auto get = [&](const std::optional<Panels>& tensor, int64_t steps, double absent) {
          return tensor ? tensor->values[line * tensor->height + k / steps] : absent;
        };
        const auto& [element, scale, zero_point, offset, outer_scale, outer_offset] = tensors;
        const double scaled = (get(element, 1, 0) - get(zero_point, format.block, 0)) *
                              get(scale, format.block, 1) * get(outer_scale, format.outer_block, 1);
        const double added =
            get(offset, format.block, 0) * get(outer_offset, format.outer_block, 1);
        values.push_back(scaled + added);
        gauges.push_back(std::abs(scaled) + std::abs(added));
      }
    }
  }

  std::array<std::optional<Panels>, 6> tensors;  // In the order of the call's operands.
  std::vector<double> values;
  std::vector<double> gauges;
};

class Product {
 public:
  Product(const Format& format, std::mt19937& random) : format_(format), x_(kRows * format.depth) {
    for (int part = 0; part < (format.gated ? 2 : 1); ++part) parts_.emplace_back(format, random);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (float& x : x_) x = uniform(random);
    const auto row = [&](int64_t i) { return x_.begin() + (kLastGroup + i) * format.depth; };
    std::fill(row(0), row(1), -3.0F);
    std::fill(row(1), row(2), 0.5F);
    std::fill(row(2), row(2) + Min<int64_t>(format.block, format.depth), 0.0F);
    row(3)[format.depth - 1] = std::numeric_limits<float>::quiet_NaN();
    infinite_ = &row(4)[1];
  }

  // Works out what the product has to be.
  void Expect(bool quantizes) {
    quantizes_ = quantizes;
    *infinite_ = quantizes ? -std::numeric_limits<float>::infinity() : 1;
    exact_.assign(kRows * kCols, 1);
    gauges_.assign(kRows * kCols, 1);
    const int64_t depth = format_.depth;
    for (int64_t group = 0, i = 0; group < kGroups; ++group) {
      for (const int64_t end = i + kSizes[group]; i < end; ++i) {
        const std::vector<double> row = Row(i);
        for (int64_t j = 0; j < kCols; ++j) {
          for (const Weights& part : parts_) {
            double sum = 0;
            double gauge = 0;
            for (int64_t k = 0, at = (group * kCols + j) * depth; k < depth; ++k, ++at) {
              sum += row[k] * part.values[at];
              gauge += std::abs(row[k]) * part.gauges[at];
            }
            exact_[i * kCols + j] *= sum;
            gauges_[i * kCols + j] *= gauge;
          }
        }
      }
    }
  }

  bool Passes(const cpu::Kernels& kernels) {
    const Guarded<float> all = Multiply(0, kRows, kernels, 5);
    for (int64_t at = 0; at < kRows * kCols; ++at) {
      // The terms of a constant row and column have one sign, so their errors add up.
      const bool is_constant = at / kCols - kLastGroup == 0 || at / kCols - kLastGroup == 1;
      const double ratio =
          is_constant && !quantizes_ ? Max<double>(16, static_cast<double>(format_.depth)) : 16;
      const bool is_right = std::isnan(exact_[at])
                                ? std::isnan(all[at])
                                : std::abs(all[at] - exact_[at]) <= ratio * 0x1p-23 * gauges_[at];
      if (!is_right) return false;
    }
    const auto same = [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); };
    return std::ranges::all_of(std::array{1, 2, 6, 9, 31, 41, 43, 44, 45}, [&](int64_t rows) {
      const Guarded<float> some = Multiply(kLastGroup, rows, kernels, rows % 2 == 0 ? 1 : 64);
      return std::equal(some.begin(), some.end(), all.begin() + kLastGroup * kCols, same);
    });
  }

 private:
  // The values that a row stands for.
  std::vector<double> Row(int64_t i) const {
    const std::span<const float> x = std::span(x_).subspan(i * format_.depth, format_.depth);
    std::vector<double> row(x.begin(), x.end());
    for (int64_t first = 0; quantizes_ && first < format_.depth; first += format_.block) {
      const int64_t end = Min(first + format_.block, format_.depth);
      float most = 0;
      for (int64_t k = first; k < end; ++k) most = Max(most, std::abs(x[k]));
      const float scale = most == 0 ? 1 : most / 127;
      for (int64_t k = first; k < end; ++k) row[k] = double{std::nearbyint(x[k] / scale)} * scale;
    }
    return row;
  }

  // All rows in their groups, or else some of the last group as a dense product.
  Guarded<float> Multiply(int64_t first, int64_t rows, const cpu::Kernels& kernels,
                          int64_t threads) {
    enum : int32_t { kM, kK, kN, kG };  // NOLINT(performance-enum-size): they are labels.
    const bool grouped = rows == kRows;
    const int32_t a_axes[] = {kM, kK};
    const int32_t b_axes[] = {kG, kN, kK};
    const int32_t out_axes[] = {kM, kN};
    const int64_t a_shape[] = {rows, format_.depth};
    const int64_t out_shape[] = {rows, kCols};
    Guarded<float> a(x_.begin() + first * format_.depth,
                     x_.begin() + (first + rows) * format_.depth);
    Guarded<float> out(rows * kCols);
    Guarded<int32_t> sizes(kSizes.begin(), kSizes.end());
    const auto bytes = [](auto& array) { return reinterpret_cast<std::byte*>(array.data()); };

    Call call{{}, {{bytes(a), kF32, a_shape}}, {{bytes(out), kF32, out_shape}}};
    for (size_t i = 0; i < parts_.front().tensors.size(); ++i) {
      for (Weights& part : parts_) {
        if (auto& tensor = part.tensors[i]) call.operands.push_back(tensor->buffer(grouped));
      }
    }
    Attributes& attributes = call.attributes;
    attributes.a_axes = a_axes;
    attributes.b_params_axes = attributes.b_axes = Labels(b_axes).last(grouped ? 3 : 2);
    attributes.out_axes = out_axes;
    attributes.epilogue.gated = format_.gated;
    if (grouped) {
      call.operands.push_back({bytes(sizes), kS32, {&kGroups, 1}});
      attributes.sizes_axes = Labels(b_axes).first(1);
      attributes.ragged_axis = kM;
    }
    Encoding& encoding = attributes.encoding.emplace();
    encoding.quantize_a = quantizes_;
    encoding.packed = encoding.b_scale = true;
    encoding.b_dtype = format_.element;
    encoding.b_zero_point = format_.zero_point.has_value();
    encoding.b_offset = format_.offset.has_value();
    encoding.b_outer_scale = format_.outer_scale.has_value();
    encoding.b_outer_offset = format_.outer_offset.has_value();
    encoding.b_block = format_.block;
    encoding.b_outer_block = format_.outer_block;
    RunOnThreads(MakeProblem(call), kernels, threads);
    return out;
  }

  const Format& format_;
  std::vector<Weights> parts_;
  std::vector<float> x_;
  float* infinite_ = nullptr;  // Only among integers does infinity make a whole row NaN.
  bool quantizes_ = false;
  std::vector<double> exact_;
  std::vector<double> gauges_;
};

// The supported ones, and AVX-512 without VNNI, which no processor that has VNNI would choose.
std::vector<cpu::Kernels> AllKernels() {
  std::vector<cpu::Kernels> all = cpu::SupportedKernels();
#ifdef __x86_64__
  if (all.back().floats == cpu::kAvx512Kernels.floats) {
    all.emplace_back(cpu::kAvx512Kernels).name = "avx512 without VNNI";
  }
#endif
  return all;
}

}  // namespace

Tally TestBlockFormats(std::mt19937& random) {
  Tally tally;
  for (const Format& format : kFormats) {
    Product product(format, random);
    for (const bool quantizes : {false, true}) {
      if (quantizes && !IsInteger(format.element)) continue;
      product.Expect(quantizes);
      const cpu::Arithmetic* tested = nullptr;
      for (const cpu::Kernels& kernels : AllKernels()) {
        const cpu::Arithmetic* arithmetic = quantizes ? kernels.byte_blocks : kernels.floats;
        if (std::exchange(tested, arithmetic) == arithmetic) continue;
        const bool passes = product.Passes(kernels);
        ++(passes ? tally.passed : tally.failed);
        if (passes) continue;
        std::printf("%s is wrong for format %td with %s rows\n", kernels.name, &format - kFormats,
                    quantizes ? "int8" : "float");
      }
    }
  }
  return tally;
}

}  // namespace jax_gemm::testing
