// Runs the CPU back end without Python, for the checks that the main suite cannot reach: guard
// pages, emulation, and ThreadSanitizer. The reference is a plain loop in double.
#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cpu/driver/gemm.h"
#include "cpu/driver/schedule.h"
#include "cpu/isa/list.h"
#include "testing/block_formats.h"
#include "testing/guarded.h"
#include "testing/normalization.h"
#include "testing/run_on_threads.h"

namespace jax_gemm {
namespace {

using testing::Guarded;
using testing::RunOnThreads;

constexpr int32_t kM = 0;
constexpr int32_t kK = 1;
constexpr int32_t kN = 2;

// An array of multiples of 1/64 in [-1, 1], which every dtype holds exactly.
struct Array {
  Array(DType type, std::vector<int64_t> sizes, std::mt19937& random)
      : dtype(type), shape(std::move(sizes)) {
    int64_t size = 1;
    for (const int64_t extent : shape) size *= extent;
    bytes.resize(size * SizeOf(dtype));
    for (int64_t i = 0; i < size; ++i) {
      const float x = static_cast<float>(static_cast<int>(random() % 129) - 64) / 64;
      const auto bits = std::bit_cast<uint32_t>(x);
      const uint32_t half =
          x == 0 ? 0 : (bits >> 16 & 0x8000U) | (((bits & 0x7FFFFFFFU) >> 13) - (112U << 10));
      const uint32_t stored =
          dtype == DType::kF32 ? bits : (dtype == DType::kBF16 ? bits >> 16 : half);
      std::memcpy(&bytes[i * SizeOf(dtype)], &stored, SizeOf(dtype));
    }
  }

  double operator[](int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * SizeOf(dtype)], SizeOf(dtype));
    if (dtype != DType::kF16) return std::bit_cast<float>(dtype == DType::kF32 ? bits : bits << 16);
    const int exponent = static_cast<int>(bits >> 10 & 31U);
    const double magnitude =
        std::ldexp((bits & 1023U) + (exponent > 0 ? 1024 : 0), Max(exponent, 1) - 25);
    return bits >> 15 != 0 ? -magnitude : magnitude;
  }

  Buffer buffer() { return {bytes.data(), dtype, shape}; }

  DType dtype;
  std::vector<int64_t> shape;
  Guarded<std::byte> bytes;
};

struct Case {
  int64_t m;
  int64_t k;
  int64_t n;
  DType dtype;
  bool transpose_a;
  bool transpose_b;
  int64_t threads;
  bool backward;  // (a b) * silu'(z) and its column sums, or else silu(a b + bias).
};

// Returns whether the threads' scratch stays within the bound that the manual gives.
bool Run(const Call& call, const cpu::Kernels& kernels, int64_t pool_size) {
  Problem problem = MakeProblem(call);
  RunOnThreads(problem, kernels, pool_size);
  const cpu::Path path = cpu::ChoosePath(problem, kernels);
  const cpu::Schedule schedule = cpu::MakeSchedule(problem, path, kernels, {pool_size, 2 << 20});
  return pool_size * schedule.worker.total() * 4 <= 28 << 20;
}

bool Passes(const Case& c, const cpu::Kernels& kernels, std::mt19937& random) {
  using Shape = std::vector<int64_t>;
  using Axes = std::vector<int32_t>;
  Array a(c.dtype, c.transpose_a ? Shape{c.k, c.m} : Shape{c.m, c.k}, random);
  Array b(c.dtype, c.transpose_b ? Shape{c.n, c.k} : Shape{c.k, c.n}, random);
  Array extra(c.dtype, c.backward ? Shape{c.m, c.n} : Shape{c.n}, random);
  Array out(c.dtype, {c.m, c.n}, random);
  Array sum(DType::kF32, {c.n}, random);
  const Axes a_axes = c.transpose_a ? Axes{kK, kM} : Axes{kM, kK};
  const Axes b_axes = c.transpose_b ? Axes{kN, kK} : Axes{kK, kN};
  const Axes out_axes{kM, kN};
  const Axes columns{kN};

  Call call{{}, {a.buffer(), b.buffer(), extra.buffer()}, {out.buffer()}};
  Attributes& attributes = call.attributes;
  attributes.a_axes = a_axes;
  attributes.b_axes = b_axes;
  attributes.out_axes = out_axes;
  attributes.epilogue.activation = Activation::kSilu;
  if (c.backward) {
    attributes.z_axes = out_axes;
    attributes.sum_axes = columns;
    attributes.epilogue.derivative = true;
    attributes.epilogue.sum_of = SumOf::kOutput;
    call.results.push_back(sum.buffer());
  } else {
    attributes.bias_axes = columns;
  }
  bool passes = Run(call, kernels, c.threads);

  const double roundoff =
      c.dtype == DType::kF32 ? 0x1p-24 : (c.dtype == DType::kF16 ? 0x1p-11 : 0x1p-8);
  const auto is_close = [](double found, double exact, double rounding, double gauge) {
    return std::abs(found - exact) < rounding * std::abs(exact) + 16 * 0x1p-23 * gauge;
  };
  for (int64_t j = 0; j < c.n; ++j) {
    double total = 0;
    double total_gauge = 0;
    for (int64_t i = 0; i < c.m; ++i) {
      double product = 0;
      double gauge = 1;
      for (int64_t k = 0; k < c.k; ++k) {
        const double term = a[c.transpose_a ? k * c.m + i : i * c.k + k] *
                            b[c.transpose_b ? j * c.k + k : k * c.n + j];
        product += term;
        gauge += std::abs(term);
      }
      const double z = c.backward ? extra[i * c.n + j] : product + extra[j];
      const double s = 1 / (1 + std::exp(-z));
      const double y = c.backward ? product * s * (1 + z * (1 - s)) : z * s;
      passes &= is_close(out[i * c.n + j], y, roundoff, gauge);
      total += y;
      total_gauge += gauge;
    }
    passes &= !c.backward || is_close(sum[j], total, 0x1p-24, total_gauge);
  }
  return passes;
}

// Both ragged modes on the same groups. The values make every sum exact. With an index, a stands
// for x and b for the cotangent.
bool GroupsPass(DType dtype, Indexed indexed, int64_t pool_size, const cpu::Kernels& kernels,
                std::mt19937& random) {
  constexpr int32_t kG = 3;
  constexpr int64_t kRows = 330;
  constexpr int64_t kDepth = 70;
  constexpr int64_t kCols = 150;
  Guarded<int32_t> sizes{1, 0, 7, 140, 0, 0, 9, 20, 21, 2, 100, 3};
  const std::vector<int64_t> groups{std::ssize(sizes)};
  constexpr int32_t kLines = 41;
  // Some entries lie outside the lines.
  Guarded<int32_t> index(kRows);
  for (int32_t& entry : index) entry = static_cast<int32_t>(random() % (kLines + 4)) - 2;
  const auto line = [&](Indexed operand, int64_t row) {
    return operand == indexed ? std::clamp(index[row], 0, kLines - 1) : row;
  };
  Array x(dtype, {indexed == Indexed::kA ? kLines : kRows, kDepth}, random);
  Array w(dtype, {groups[0], kDepth, kCols}, random);
  Array ct(dtype, {indexed == Indexed::kB ? kLines : kRows, kCols}, random);
  Array y(DType::kF32, {kRows, kCols}, random);
  Array dw(DType::kF32, w.shape, random);
  const int32_t x_axes[] = {kM, kK};
  const int32_t w_axes[] = {kG, kK, kN};
  const int32_t y_axes[] = {kM, kN};
  const auto run = [&](Array& b, Labels b_axes, Array& out, Labels out_axes) {
    const Buffer counts{reinterpret_cast<std::byte*>(sizes.data()), DType::kS32, groups};
    Call call{{}, {x.buffer(), b.buffer(), counts}, {out.buffer()}};
    call.attributes.a_axes = x_axes;
    call.attributes.b_axes = b_axes;
    call.attributes.out_axes = out_axes;
    call.attributes.sizes_axes = Labels(w_axes).first(1);
    call.attributes.ragged_axis = kM;
    if (indexed == Indexed::kA || (indexed == Indexed::kB && &b == &ct)) {
      call.attributes.indexed = indexed;
      call.operands.push_back(
          {reinterpret_cast<std::byte*>(index.data()), DType::kS32, std::span(y.shape).first(1)});
    }
    RunOnThreads(MakeProblem(call), kernels, pool_size);
  };
  run(w, w_axes, y, y_axes);
  run(ct, y_axes, dw, w_axes);

  std::vector<double> exact_y(kRows * kCols);
  std::vector<double> exact_dw(groups[0] * kDepth * kCols);
  for (int64_t g = 0, i = 0; g < groups[0]; ++g) {
    for (const int64_t end = i + sizes[g]; i < end; ++i) {
      for (int64_t at = 0; at < kDepth * kCols; ++at) {
        const double factor = x[line(Indexed::kA, i) * kDepth + at / kCols];
        exact_y[i * kCols + at % kCols] += factor * w[g * kDepth * kCols + at];
        exact_dw[g * kDepth * kCols + at] += factor * ct[line(Indexed::kB, i) * kCols + at % kCols];
      }
    }
  }
  const auto equals = [](const Array& found, const std::vector<double>& exact) {
    int64_t i = 0;
    return std::ranges::all_of(exact, [&](double value) { return found[i++] == value; });
  };
  return equals(y, exact_y) && equals(dw, exact_dw);
}

// Packed int8 weights with or without zero points, times int8, floats, floats that the call
// quantises, or uint8. The floats are those that quantise to themselves, so every sum is exact.
bool PackedPasses(int64_t m, int variant, bool has_zero_points, const cpu::Kernels& kernels,
                  std::mt19937& random) {
  // Only a b of up to two chunks is read in place by many rows.
  const int64_t depth = m > 8 && variant % 2 == 0 ? 2200 : 1100;
  constexpr int64_t kCols = 144;
  const auto draw = [&]<typename T>(int64_t count, T /*type*/, int range) {
    Guarded<T> values(count);
    for (T& value : values) value = static_cast<T>(static_cast<int>(random() % range) - range / 2);
    return values;
  };
  auto rows = draw(m * depth, int8_t{}, 256);
  auto panels = draw(kCols * depth, int8_t{}, has_zero_points ? 200 : 256);
  auto zero_points = draw(kCols, int32_t{}, has_zero_points ? 9 : 1);
  for (int64_t i = 0; i < m; ++i) rows[i * depth] = -128, rows[i * depth + 1] = 127;
  Guarded<float> floats(rows.begin(), rows.end());
  Guarded<int32_t> out(m * kCols);

  const bool is_unsigned = variant == 3;
  const bool is_exact = variant == 0 || is_unsigned;
  const int64_t shapes[][3] = {{m, depth}, {kCols / kPanel, depth / 4, kPanel}, {m, kCols}};
  const auto buffer = [](auto& values, DType dtype, std::span<const int64_t> shape) {
    return Buffer{reinterpret_cast<std::byte*>(values.data()), dtype, shape};
  };
  const int32_t axes[][2] = {{kM, kK}, {kN, kK}, {kM, kN}};
  Call call{{},
            {is_exact ? buffer(rows, is_unsigned ? DType::kU8 : DType::kS8, {shapes[0], 2})
                      : buffer(floats, DType::kF32, {shapes[0], 2}),
             buffer(panels, DType::kU32, shapes[1]), buffer(zero_points, DType::kS32, {&kCols, 1})},
            {buffer(out, is_exact ? DType::kS32 : DType::kF32, {shapes[2], 2})}};
  call.attributes.a_axes = axes[0];
  call.attributes.b_axes = axes[1];
  call.attributes.out_axes = axes[2];
  if (has_zero_points) {
    call.attributes.b_params_axes = Labels(axes[1]).first(1);
  } else {
    call.operands.pop_back();
  }
  Encoding& encoding = call.attributes.encoding.emplace();
  encoding.packed = true;
  encoding.b_zero_point = has_zero_points;
  encoding.quantize_a = variant == 2;
  encoding.b_dtype = DType::kS8;
  RunOnThreads(MakeProblem(call), kernels, 5);

  for (int64_t at = 0; at < m * kCols; ++at) {
    const int64_t j = at % kCols;
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t word = (j / kPanel * (depth / 4) + k / 4) * kPanel + j % kPanel;
      const int8_t x = rows[at / kCols * depth + k];
      sum +=
          (is_unsigned ? static_cast<uint8_t>(x) : x) * (panels[4 * word + k % 4] - zero_points[j]);
    }
    if (is_exact ? out[at] != sum : std::bit_cast<float>(out[at]) != static_cast<float>(sum)) {
      return false;
    }
  }
  return true;
}

// Doubles and complex numbers, updated in place. Small integers make every sum exact.
template <typename T>
bool WidePasses(DType dtype, bool transposed, const cpu::Kernels& kernels, std::mt19937& random) {
  constexpr int64_t kRows = 43;
  constexpr int64_t kDepth = 530;
  constexpr int64_t kCols = 71;
  const auto draw = [&](int64_t count) {
    Guarded<T> values(count);
    for (T& x : values) {
      x = static_cast<float>(random() % 9) - 4;
      if constexpr (!std::is_same_v<T, double>) x.imag(static_cast<float>(random() % 9) - 4);
    }
    return values;
  };
  Guarded<T> a = draw(kRows * kDepth);
  Guarded<T> b = draw(kDepth * kCols);
  Guarded<T> c = draw(kRows * kCols);
  Guarded<T> exact = c;
  for (int64_t at = 0; at < kRows * kCols; ++at) {
    for (int64_t k = 0, i = at / kCols, j = at % kCols; k < kDepth; ++k) {
      exact[at] +=
          transposed ? a[k * kRows + i] * b[j * kDepth + k] : a[i * kDepth + k] * b[k * kCols + j];
    }
  }
  int64_t shapes[][2] = {{kRows, kDepth}, {kDepth, kCols}, {kRows, kCols}};
  int32_t axes[][2] = {{kM, kK}, {kK, kN}, {kM, kN}};
  for (int i = 0; transposed && i < 2; ++i) {
    std::ranges::reverse(shapes[i]);
    std::ranges::reverse(axes[i]);
  }
  const auto buffer = [&](Guarded<T>& values, int i) {
    return Buffer{reinterpret_cast<std::byte*>(values.data()), dtype, shapes[i]};
  };
  Call call{{}, {buffer(a, 0), buffer(b, 1), buffer(c, 2)}, {buffer(c, 2)}};
  call.attributes.a_axes = axes[0];
  call.attributes.b_axes = axes[1];
  call.attributes.residual_axes = call.attributes.out_axes = axes[2];
  return Run(call, kernels, transposed ? 256 : 5) && c == exact;
}

// Names the kernels with the extensions that they use, as in "avx512+bytes+pairs".
std::string NameOf(const cpu::Kernels& kernels) {
  return std::string(kernels.name) + (kernels.bytes != nullptr ? "+bytes" : "") +
         (kernels.bf16_pairs != nullptr ? "+pairs" : "");
}

// Fails unless the `required` kernels are among those that ran.
int RunAll(std::set<std::string> required) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  auto [passed, failed] = testing::TestBlockFormats(random);
  const testing::Tally normalized = testing::TestNormalization(random);
  passed += normalized.passed;
  failed += normalized.failed;
  const int64_t shapes[][3] = {{1, 1, 1},      {7, 9, 17},     {13, 33, 71},   {1, 1100, 403},
                               {6, 1030, 150}, {530, 40, 90},  {37, 530, 131}, {700, 600, 2},
                               {8, 9000, 20},  {200, 520, 70}, {3, 1024, 35},  {8, 2048, 37}};
  const cpu::Arithmetic* floats = nullptr;
  for (const cpu::Kernels& kernels : cpu::SupportedKernels()) {
    std::printf("%s\n", NameOf(kernels).c_str());
    required.erase(NameOf(kernels));
    for (int i = 0; i < 24; ++i) {
      const bool passes =
          PackedPasses(i < 8 ? 1 : (i < 16 ? 7 : 131), i % 4, i % 8 < 4, kernels, random);
      ++(passes ? passed : failed);
      if (!passes) std::printf("%s is wrong for packed weights, variant %d\n", kernels.name, i);
    }
    // Some differ from the ones before them only in their integer kernels.
    if (std::exchange(floats, kernels.floats) == kernels.floats) continue;
    for (int i = 0; i < 12; ++i) {
      const auto indexed = static_cast<Indexed>(Max(i / 3 - 1, 0));
      const bool passes =
          GroupsPass(static_cast<DType>(i % 3), indexed, i % 2 == 0 ? 64 : 5, kernels, random);
      ++(passes ? passed : failed);
      if (!passes) std::printf("%s is wrong for groups, variant %d\n", kernels.name, i);
    }
    for (const bool transposed : {false, true}) {
      const bool passes =
          WidePasses<double>(DType::kF64, transposed, kernels, random) &&
          WidePasses<std::complex<float>>(DType::kC64, transposed, kernels, random) &&
          WidePasses<std::complex<double>>(DType::kC128, transposed, kernels, random);
      ++(passes ? passed : failed);
      if (!passes) std::printf("%s is wrong for doubles or complex numbers\n", kernels.name);
    }
    for (const auto& [m, k, n] : shapes) {
      for (int i = 0; i < 12; ++i) {
        const Case c{
            m,     k, n, static_cast<DType>(i % 3), i % 2 == 1, i % 4 >= 2, i % 5 < 2 ? 256 : 5,
            i >= 6};
        if (Passes(c, kernels, random)) {
          ++passed;
        } else {
          ++failed;
          std::printf("%s is wrong for %.0fx%.0fx%.0f, variant %d\n", kernels.name, double(m),
                      double(k), double(n), i);
        }
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  for (const std::string& name : required) std::printf("%s did not run\n", name.c_str());
  return failed == 0 && required.empty() ? 0 : 1;
}

}  // namespace
}  // namespace jax_gemm

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int count, char** words) { return jax_gemm::RunAll({words + 1, words + count}); }
