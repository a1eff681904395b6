// What all of this machine's cores can do at best, with no GEMM around it.
#include <omp.h>

#include <cstdint>
#include <cstring>

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));
using Words = int32_t __attribute__((vector_size(kBytes)));

#ifdef __aarch64__
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif
constexpr int kStreams = 4;
constexpr int64_t kTasksPerThread = 16;

// Volatile, so that the compiler can neither fold the work nor drop it.
volatile float seed = 0.5F;
volatile float float_sink;
volatile int32_t word_sink;

}  // namespace

extern "C" void MultiplyAdd(int64_t flops) {
  const int64_t tasks = omp_get_max_threads() * kTasksPerThread;
  const int64_t steps = flops / (tasks * kChains * 2 * (kBytes / 4));
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < tasks; ++task) {
    const Floats x = Floats{} + seed;
    Floats sums[kChains];
    for (Floats& sum : sums) sum = x + seed;
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
      for (Floats& sum : sums) sum = sum * x + x;
    }
#pragma GCC unroll 24
    for (const Floats& sum : sums) float_sink = sum[0] + sum[kBytes / 4 - 1];
  }
}

extern "C" void Read(const char* data, int64_t bytes) {
  const int64_t tasks = omp_get_max_threads() * kTasksPerThread;
  const int64_t stream = bytes / (tasks * kStreams);
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < tasks; ++task) {
    Words total{};
    for (int64_t at = 0; at + kBytes <= stream; at += kBytes) {
      for (int i = 0; i < kStreams; ++i) {
        Words words;
        std::memcpy(&words, data + (task * kStreams + i) * stream + at, kBytes);
        total ^= words;
      }
    }
    for (int i = 0; i < kBytes / 4; ++i) word_sink = total[i];
  }
}
