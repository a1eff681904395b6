#include "cpu/gemm.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include "cpu/grouped.h"
#include "cpu/quantized_rows.h"
#include "cpu/schedule.h"
#include "cpu/system/scratch.h"
#include "cpu/worker.h"

namespace jax_gemm::cpu {
namespace {

// Adds up the row groups' shares of the sum, in order. With no groups the sum is 0.
void AddShares(const Problem& problem, const float* shares, int64_t groups, int64_t begin,
               int64_t end) {
  const int64_t size = SumSize(problem);
  for (int part = 0; part < problem.outputs(); ++part) {
    auto* sum = reinterpret_cast<float*>(problem.tensors.sum[part].data);
    std::fill(sum + begin, sum + end, 0.0F);
    for (int64_t group = 0; group < groups; ++group) {
      const float* share = shares + (group * problem.outputs() + part) * size;
      for (int64_t i = begin; i < end; ++i) sum[i] += share[i];
    }
  }
}

int64_t OutSize(const Problem& problem) {
  const int64_t groups = problem.ragged == Ragged::kK ? problem.groups.axis.size : 1;
  return problem.batch.size() * problem.folded.size() * groups * problem.m.size * problem.n.size;
}

}  // namespace

void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool, int64_t l2_bytes) {
  if (problem.tensors.sum[0].present && problem.tensors.sum[0].dtype != DType::kF32) {
    throw InvalidCall("on the CPU, sum must be float32");
  }
  if (problem.empty()) return AddShares(problem, nullptr, 0, 0, SumSize(problem));

  const int64_t elements = OutSize(problem);
  const Tensors& t = problem.tensors;
  for (const Tensor& result : {t.out[0], t.out[1], t.aux[0], t.aux[1]}) {
    if (result.present && !problem.out_is_view)
      PreferHugePages(result.data, elements * SizeOf(result.dtype));
  }

  const Resources resources{.threads = pool.threads(), .l2_bytes = l2_bytes};
  std::optional<QuantizedRows> rows;
  if (problem.encoding.quantize_a) rows.emplace(problem, kernels, resources, pool);
  if (problem.ragged != Ragged::kNone) return GroupedGemm(problem, kernels, resources, pool);

  const Path path = ChoosePath(problem);
  const Schedule schedule = MakeSchedule(problem, path, kernels, resources);
  std::unique_ptr<float[]> shares;
  if (schedule.shared_floats > 0) shares.reset(new float[schedule.shared_floats]);
  float* shared = shares.get();

  const auto run = [&](int64_t task) {
    const Worker worker(problem, schedule, kernels, ThreadScratch(schedule.worker.total()), shared);
    schedule.ForEachTile(task, [&](const Tile& tile) { worker.Run(tile); });
  };
  pool.ParallelFor(schedule.workers, schedule.tasks(), std::cref(run));

  if (shared == nullptr) return;

  const int64_t size = schedule.k_parts > 1 ? schedule.cols : SumSize(problem);
  const int64_t workers = Workers(problem, resources, static_cast<double>(schedule.shared_floats));
  const int64_t part = RoundUp(CeilDiv(size, workers), kPanel);
  const auto add = [&](int64_t task) {
    const int64_t end = Min((task + 1) * part, size);
    if (schedule.k_parts > 1) {
      Worker(problem, schedule, kernels, shared, shared).Combine(task * part, end);
    } else {
      AddShares(problem, shared, schedule.row_groups(), task * part, end);
    }
  };
  pool.ParallelFor(CeilDiv(size, part), CeilDiv(size, part), std::cref(add));
}

std::string Describe(Problem problem, const Kernels& kernels) {
  std::string name = kernels.name;
  if (problem.is_wide()) name += IsComplex(problem.tensors.a.dtype) ? " complex" : " double";
  if (problem.is_integer()) name += " integer";
  if (problem.encoding.packed) name += " packed";
  if (problem.ragged != Ragged::kNone)
    return name + " " + DescribeGrouped(problem, kernels, L2CacheBytes());
  if (ChoosePath(problem) == Path::kFewRows) {
    if (problem.encoding.packed) return name + " few-row";
    return name + " few-row " + (problem.n.stride[kB] == 1 ? "[K,N]" : "[N,K]");
  }
  const Lane lane = LaneOf(problem, Path::kBlocked, kernels);
  if (lane == Lane::kTwoBf16) name += " bf16";
  return name + " blocked " + std::to_string(ArithmeticOf(lane, kernels).tile_rows) + "x" +
         std::to_string(kernels.tile_cols / ElementFloats(problem));
}

}  // namespace jax_gemm::cpu
