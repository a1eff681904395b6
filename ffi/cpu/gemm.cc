#include "cpu/gemm.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/machine.h"
#include "cpu/schedule.h"
#include "cpu/worker.h"

namespace jax_gemm::cpu {
namespace {

// Adds up the row groups' shares of the sum, in order. With no groups the sum is 0.
void AddShares(const Problem& problem, const float* shares, int64_t groups) {
  const int64_t size = SumSize(problem);
  for (int part = 0; part < problem.outputs(); ++part) {
    auto* sum = reinterpret_cast<float*>(problem.tensors.sum[part].data);
    std::fill_n(sum, size, 0.0F);
    for (int64_t group = 0; group < groups; ++group) {
      const float* share = shares + (group * problem.outputs() + part) * size;
      for (int64_t i = 0; i < size; ++i) sum[i] += share[i];
    }
  }
}

float* Align(std::byte* scratch) {
  const auto address = reinterpret_cast<uintptr_t>(scratch);
  return reinterpret_cast<float*>(scratch + (RoundUp(address, kScratchAlignment) - address));
}

}  // namespace

void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool,
          std::span<std::byte> scratch) {
  if (problem.tensors.sum[0].present && problem.tensors.sum[0].dtype != DType::kF32) {
    throw InvalidCall("on the CPU, sum must be float32");
  }
  if (problem.empty()) return AddShares(problem, nullptr, 0);

  const Path path = ChoosePath(problem);
  const auto given = static_cast<int64_t>(scratch.size());
  const Schedule schedule =
      MakeSchedule(problem, path, kernels,
                   {.threads = pool.threads, .scratch_bytes = given, .l2_bytes = L2CacheBytes()});
  // A tiny max_workspace, or a program exported by another version, must still run.
  std::vector<std::byte> own;
  if (schedule.scratch_bytes() > given) {
    own.resize(schedule.scratch_bytes());
    scratch = own;
  }
  float* shared = Align(scratch.data());

  const auto run = [&](int64_t task, int64_t index) {
    float* mine = shared + schedule.shared_floats + index * schedule.worker.total();
    const Worker worker(problem, schedule, kernels, mine, shared);
    schedule.ForEachTile(task, [&](const Tile& tile) { worker.Run(tile); });
  };
  ParallelFor(pool, schedule.workers, schedule.tasks(), std::cref(run));
  if (schedule.shared_floats > 0) AddShares(problem, shared, schedule.row_groups());
}

std::string Describe(Problem problem, const Kernels& kernels) {
  const std::string name = kernels.name;
  if (ChoosePath(problem) == Path::kFewRows) {
    return name + " few-row " + (problem.n.stride[kB] == 1 ? "[K,N]" : "[N,K]");
  }
  return name + " blocked " + std::to_string(kernels.tile_rows) + "x" +
         std::to_string(kernels.tile_cols);
}

}  // namespace jax_gemm::cpu
