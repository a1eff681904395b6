#include "testing/normalization.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "cpu/driver/normalize.h"
#include "cpu/isa/list.h"
#include "testing/guarded.h"
#include "testing/run_on_threads.h"

namespace jax_gemm::testing {
namespace {

constexpr int64_t kElements = 150'000;  // Enough for several threads.

Guarded<float> Draw(int64_t count, std::mt19937& random) {
  Guarded<float> values(count);
  for (float& x : values) x = static_cast<float>(random() % 4001) / 500 - 4;
  return values;
}

template <typename T>
std::byte* Bytes(Guarded<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

bool LayerNormPasses(int64_t size, const cpu::Kernels& kernels, std::mt19937& random) {
  const int64_t rows = kElements / size;
  Guarded<float> x = Draw(rows * size, random);
  Guarded<float> scale = Draw(size, random);
  Guarded<float> bias = Draw(size, random);
  Guarded<float> y = x;
  const cpu::NormalizeArgs args{.rows = rows,
                                .size = size,
                                .from = Bytes(y),
                                .from_dtype = DType::kF32,
                                .centers = true,
                                .epsilon = 0.5,
                                .scale = {Bytes(scale), DType::kF32},
                                .bias = {Bytes(bias), DType::kF32},
                                .to = Bytes(y),
                                .to_dtype = DType::kF32};
  WithThreads(5, [&](const cpu::ThreadPool& pool) { Normalize(args, {}, kernels, pool); });

  const auto count = static_cast<double>(size);
  for (int64_t first = 0; first < rows * size; first += size) {
    const double mean = std::accumulate(&x[first], &x[first] + size, 0.0) / count;
    double variance = 0;
    for (int64_t i = 0; i < size; ++i) variance += std::pow(x[first + i] - mean, 2) / count;
    for (int64_t i = 0; i < size; ++i) {
      const double exact = (x[first + i] - mean) / std::sqrt(variance + 0.5) * scale[i] + bias[i];
      if (!(std::abs(y[first + i] - exact) < 4e-6)) return false;
    }
  }
  return true;
}

// The rows have two axes. The mask repeats along the second, and the bias along the first.
bool SoftmaxPasses(int64_t size, const cpu::Kernels& kernels, std::mt19937& random) {
  const int64_t inner = kElements / size / 3;
  const int64_t shapes[][3] = {{3, inner, size}, {3, 1, size}, {1, inner, size}};
  Guarded<float> x = Draw(3 * inner * size, random);
  Guarded<float> bias = Draw(inner * size, random);
  Guarded<uint8_t> mask(3 * size);
  for (uint8_t& flag : mask) flag = random() % 2;
  Guarded<float> y(x.size());
  const cpu::SoftmaxArgs first{.size = size,
                               .from = x.data(),
                               .factor = 0.5,
                               .bias = bias.data(),
                               .mask = Bytes(mask),
                               .fill = -3,
                               .inverts = false,
                               .zeroes = false,
                               .to = y.data()};
  WithThreads(5, [&](const cpu::ThreadPool& pool) {
    Normalize(cpu::Softmaxes{first, shapes[0], shapes[1], shapes[2]}, {}, kernels, pool);
  });

  std::vector<double> powers(size);
  for (int64_t row = 0; row < 3 * inner; ++row) {
    for (int64_t i = 0; i < size; ++i) {
      const double logit = x[row * size + i] / 2.0 + bias[row % inner * size + i];
      powers[i] = std::exp(mask[row / inner * size + i] != 0 ? logit : -3);
    }
    const double total = std::reduce(powers.begin(), powers.end());
    for (int64_t i = 0; i < size; ++i) {
      if (!(std::abs(y[row * size + i] * total / powers[i] - 1) < 2e-6)) return false;
    }
  }
  return true;
}

}  // namespace

Tally TestNormalization(std::mt19937& random) {
  Tally tally;
  for (const cpu::Kernels& kernels : cpu::SupportedKernels()) {
    for (const int64_t size : {3, 64, 79, 1101}) {
      const bool passes =
          LayerNormPasses(size, kernels, random) && SoftmaxPasses(size, kernels, random);
      ++(passes ? tally.passed : tally.failed);
      if (!passes) std::printf("%s normalises rows of %d wrongly\n", kernels.name, int(size));
    }
  }
  return tally;
}

}  // namespace jax_gemm::testing
