#include "cpu/driver/gemm.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include "cpu/driver/choice.h"
#include "cpu/driver/grouped.h"
#include "cpu/driver/quantized_rows.h"
#include "cpu/driver/schedule.h"
#include "cpu/driver/worker.h"
#include "cpu/system/scratch.h"

namespace jax_gemm::cpu {
namespace {

// The steps of the epilogue that this back end performs. The worker does the two sums, and
// kernels/finish.h runs the core's epilogues for the rest. That file also has shortcuts for
// contiguous tensors and for calls without scalars, which have to know of any step listed here.
constexpr EpilogueSteps kPerformedSteps(EpilogueStep::kAlpha, EpilogueStep::kBias,
                                        EpilogueStep::kAux, EpilogueStep::kActivation,
                                        EpilogueStep::kGate, EpilogueStep::kDerivative,
                                        EpilogueStep::kResidual, EpilogueStep::kBeta,
                                        EpilogueStep::kSumOfOutput, EpilogueStep::kSumOfOperand);

// While every step is performed, the compiler drops this test.
void CheckSteps(const Problem& problem) {
  if (problem.uses_any(kPerformedSteps.Others())) {
    throw InvalidCall("a step of the epilogue is not implemented on the CPU");
  }
}

// Adds up the shares that the rows of tiles have in the sum, in order. With none, the sum is 0.
void AddShares(const Problem& problem, const float* shares, int64_t row_tiles, int64_t begin,
               int64_t end) {
  const int64_t size = SumSize(problem);
  for (int part = 0; part < problem.outputs(); ++part) {
    auto* sum = reinterpret_cast<float*>(problem.tensors.sum[part].data);
    std::fill(sum + begin, sum + end, 0.0F);
    for (int64_t row_tile = 0; row_tile < row_tiles; ++row_tile) {
      const float* share = shares + (row_tile * problem.outputs() + part) * size;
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
  CheckSteps(problem);
  if (problem.tensors.sum[0].present && problem.tensors.sum[0].dtype != DType::kF32) {
    throw InvalidCall("on the CPU, sum must be float32");
  }
  if (problem.empty()) return AddShares(problem, nullptr, 0, 0, SumSize(problem));

  const int64_t elements = OutSize(problem);
  const Tensors& tensors = problem.tensors;
  for (const Tensor& result : {tensors.out[0], tensors.out[1], tensors.aux[0], tensors.aux[1]}) {
    if (result.present && !problem.out_is_view)
      PreferHugePages(result.data, elements * SizeOf(result.dtype));
  }

  const Resources resources{.threads = pool.threads(), .l2_bytes = l2_bytes};
  std::optional<QuantizedRows> rows;
  if (problem.formats.a.is_dynamic()) rows.emplace(problem, kernels, resources, pool);
  if (problem.ragged != Ragged::kNone) return GroupedGemm(problem, kernels, resources, pool);

  const Path path = ChoosePath(problem, kernels);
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
      AddShares(problem, shared, schedule.row_tiles(), task * part, end);
    }
  };
  pool.ParallelFor(CeilDiv(size, part), CeilDiv(size, part), std::cref(add));
}

std::string Describe(Problem problem, const Kernels& kernels) {
  CheckSteps(problem);
  const bool is_packed = problem.formats.b.is_packed();
  const Arithmetic& arithmetic = ChooseArithmetic(problem, Path::kBlocked, kernels);
  const std::string name =
      std::string(kernels.name) + arithmetic.numbers_label + (is_packed ? " packed" : "");
  if (problem.ragged != Ragged::kNone) {
    return name + " " + DescribeGrouped(problem, kernels, L2CacheBytes());
  }
  if (ChoosePath(problem, kernels) == Path::kFewRows) {
    if (is_packed) return name + " few-row";
    return name + " few-row " + (problem.n.stride[kB] == 1 ? "[K,N]" : "[N,K]");
  }
  return name + arithmetic.instruction_label + " blocked " +
         std::to_string(arithmetic.register_rows) + "x" + std::to_string(arithmetic.register_cols);
}

}  // namespace jax_gemm::cpu
