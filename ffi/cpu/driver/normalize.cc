#include "cpu/driver/normalize.h"

#include <functional>
#include <numeric>

#include "cpu/driver/schedule.h"
#include "cpu/system/machine.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 14;
constexpr double kCyclesPerExponential = 2;

// Calls run(first, count) for runs of rows, which take so many cycles for each element.
template <typename Run>
void ForEachRun(int64_t rows, int64_t size, double cycles, const Problem& reader,
                const ThreadPool& pool, const Run& run) {
  if (rows == 0 || size == 0) return;
  const int64_t per_task = CeilDiv(kElementsPerTask, size);
  const auto run_task = [&](int64_t task) {
    run(task * per_task, Min(per_task, rows - task * per_task));
  };
  const int64_t tasks = CeilDiv(rows, per_task);
  const Resources resources{.threads = pool.threads(), .l2_bytes = L2CacheBytes()};
  const int64_t workers = Workers(reader, resources, cycles * static_cast<double>(rows * size));
  pool.ParallelFor(Min(workers, tasks), tasks, std::cref(run_task), Helpers::kStay);
}

// Where a row of an array of shape `whole` begins in one that is broadcast to that.
int64_t StartOfRow(int64_t row, std::span<const int64_t> whole, std::span<const int64_t> shape) {
  int64_t start = 0;
  int64_t stride = shape.back();
  for (size_t axis = shape.size() - 1; axis-- > 0; row /= whole[axis]) {
    if (shape[axis] > 1) start += row % whole[axis] * stride;
    stride *= shape[axis];
  }
  return start;
}

}  // namespace

void Normalize(const NormalizeArgs& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool) {
  ForEachRun(args.rows, args.size, 1, reader, pool, [&](int64_t first, int64_t count) {
    NormalizeArgs part = args;
    part.rows = count;
    part.from += first * args.size * SizeOf(args.from_dtype);
    part.to += first * args.size * SizeOf(args.to_dtype);
    kernels.normalize(part);
  });
}

void Normalize(const Softmaxes& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool) {
  const int64_t size = args.first.size;
  const int64_t rows =
      std::reduce(args.shape.begin(), args.shape.end() - 1, int64_t{1}, std::multiplies());
  ForEachRun(rows, size, kCyclesPerExponential, reader, pool, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      SoftmaxArgs one = args.first;
      one.from += row * size;
      one.to += row * size;
      if (one.mask != nullptr) one.mask += StartOfRow(row, args.shape, args.mask_shape);
      if (one.bias != nullptr) one.bias += StartOfRow(row, args.shape, args.bias_shape);
      kernels.softmax(one);
    }
  });
}

}  // namespace jax_gemm::cpu
