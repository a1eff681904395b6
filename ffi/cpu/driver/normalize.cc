#include "cpu/driver/normalize.h"

#include "cpu/driver/schedule.h"
#include "cpu/system/machine.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 14;

}  // namespace

void Normalize(const NormalizeArgs& args, const Problem& reader, const Kernels& kernels,
               const ThreadPool& pool) {
  if (args.rows == 0 || args.size == 0) return;
  const int64_t per_task = CeilDiv(kElementsPerTask, args.size);
  const auto run = [&](int64_t task) {
    const int64_t first = task * per_task;
    NormalizeArgs part = args;
    part.rows = Min(per_task, args.rows - first);
    part.from += first * args.size * SizeOf(args.from_dtype);
    part.to += first * args.size * SizeOf(args.to_dtype);
    kernels.normalize(part);
  };
  const int64_t tasks = CeilDiv(args.rows, per_task);
  const Resources resources{.threads = pool.threads(), .l2_bytes = L2CacheBytes()};
  const int64_t workers = Workers(reader, resources, static_cast<double>(args.rows * args.size));
  pool.ParallelFor(Min(workers, tasks), tasks, std::cref(run));
}

}  // namespace jax_gemm::cpu
