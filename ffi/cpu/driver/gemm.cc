#include "cpu/driver/gemm.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/driver/choice.h"
#include "cpu/driver/grouped.h"
#include "cpu/driver/quantized_rows.h"
#include "cpu/driver/schedule.h"
#include "cpu/driver/worker.h"
#include "cpu/system/lookahead.h"
#include "cpu/system/scratch.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kMinNotedBytes = 4096;  // Fetching fewer weights ahead would gain nothing.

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

// The bytes from the first element of a tensor of b to its last.
int64_t Extent(const Problem& problem, const Tensor& tensor, Slot slot) {
  const auto reach = [&](const Axis& axis) { return (axis.size - 1) * axis.stride[slot]; };
  const Axis& columns = problem.b_columns();
  int64_t elements = problem.formats.b.is_packed()
                         ? RoundUp(columns.size, kPanel) * columns.stride[slot]
                         : reach(problem.n) + reach(problem.k) + 1;
  for (int i = 0; i < problem.batch.rank; ++i) elements += reach(problem.batch.axes[i]);
  return elements * SizeOf(tensor.dtype);
}

void NoteWeights(const Problem& problem) {
  const auto note = [&](const Tensor& tensor, Slot slot) {
    if (!tensor.present) return;
    const int64_t bytes = Extent(problem, tensor, slot);
    if (bytes >= kMinNotedBytes) NoteRead(tensor.data, bytes);
  };
  for (int part = 0; part < problem.products(); ++part) {
    if (problem.formats.b.has_packed_params()) note(problem.tensors.b_scale[part], kBParams);
    note(problem.tensors.b[part], kB);
  }
}

void Check(const Problem& problem) {
  CheckSteps(problem);
  if (problem.tensors.sum[0].present && problem.tensors.sum[0].dtype != DType::kF32) {
    throw InvalidCall("on the CPU, sum must be float32");
  }
}

void PrepareResults(const Problem& problem) {
  const int64_t elements = OutSize(problem);
  const Tensors& tensors = problem.tensors;
  for (const Tensor& result : {tensors.out[0], tensors.out[1], tensors.aux[0], tensors.aux[1]}) {
    if (result.present && !problem.out_is_view)
      PreferHugePages(result.data, elements * SizeOf(result.dtype));
  }
}

// A dense problem with its schedule.
class Product {
 public:
  Product(Problem& problem, const Kernels& kernels, const Resources& resources)
      : problem_(&problem), kernels_(&kernels) {
    const Path path = ChoosePath(problem, kernels);
    schedule_ = MakeSchedule(problem, path, kernels, resources);
    if (schedule_.shared_floats > 0) {
      shared_ = std::make_unique_for_overwrite<float[]>(schedule_.shared_floats);
    }
    NoteWeights(problem);
  }

  int64_t workers() const { return schedule_.workers; }
  int64_t tasks() const { return schedule_.tasks(); }

  void Run(int64_t task) const {
    const Worker worker(*problem_, schedule_, *kernels_, ThreadScratch(schedule_.worker.total()),
                        shared_.get());
    schedule_.ForEachTile(task, [&](const Tile& tile) { worker.Run(tile); });
  }

  // The second phase, if the tiles shared a sum.
  void AddUp(const Resources& resources, const ThreadPool& pool) const {
    float* shared = shared_.get();
    if (shared == nullptr) return;
    const Problem& problem = *problem_;
    const int64_t size = schedule_.k_parts > 1 ? schedule_.cols : SumSize(problem);
    const int64_t workers =
        Workers(problem, resources, static_cast<double>(schedule_.shared_floats));
    const int64_t part = RoundUp(CeilDiv(size, workers), kPanel);
    const auto add = [&](int64_t task) {
      const int64_t end = Min((task + 1) * part, size);
      if (schedule_.k_parts > 1) {
        Worker(problem, schedule_, *kernels_, shared, shared).Combine(task * part, end);
      } else {
        AddShares(problem, shared, schedule_.row_tiles(), task * part, end);
      }
    };
    pool.ParallelFor(CeilDiv(size, part), CeilDiv(size, part), std::cref(add),
                     HelpersAfter(problem));
  }

 private:
  const Problem* problem_;
  const Kernels* kernels_;
  Schedule schedule_{};
  std::unique_ptr<float[]> shared_;
};

}  // namespace

void Gemm(std::span<Problem> problems, const Kernels& kernels, const ThreadPool& pool,
          int64_t l2_bytes) {
  std::ranges::for_each(problems, Check);
  const Resources resources{
      .threads = pool.threads(), .l2_bytes = l2_bytes, .has_helper = ThreadPool::HasHelper()};
  std::vector<QuantizedRows> rows;
  std::vector<Product> products;
  products.reserve(problems.size());
  int64_t workers = 0;
  int64_t tasks = 0;
  for (Problem& problem : problems) {
    if (problem.empty()) {
      AddShares(problem, nullptr, 0, 0, SumSize(problem));
      continue;
    }
    PrepareResults(problem);
    if (problem.formats.a.is_dynamic()) {
      if (rows.empty() || !rows.back().Serve(problem)) {
        rows.emplace_back(problem, kernels, resources, pool);
      }
      rows.back().Restate(problem);
    }
    if (problem.ragged != Ragged::kNone) {
      GroupedGemm(problem, kernels, resources, pool);
      continue;
    }
    const Product& product = products.emplace_back(problem, kernels, resources);
    workers = Max(workers, product.workers());
    tasks += product.tasks();
  }

  const auto run = [&](int64_t task) {
    const Product* product = products.data();
    while (task >= product->tasks()) task -= product++->tasks();
    product->Run(task);
  };
  if (tasks > 0) pool.ParallelFor(workers, tasks, std::cref(run), HelpersAfter(problems.back()));
  for (const Product& product : products) product.AddUp(resources, pool);
}

void Gemm(Problem problem, const Kernels& kernels, const ThreadPool& pool, int64_t l2_bytes) {
  Gemm({&problem, 1}, kernels, pool, l2_bytes);
}

std::string Describe(Problem problem, const Kernels& kernels) {
  CheckSteps(problem);
  const bool is_packed = problem.formats.b.is_packed();
  const Arithmetic& arithmetic = ChooseArithmetic(problem, Path::kBlocked, kernels);
  const std::string name = std::string(kernels.name) + arithmetic.numbers_label +
                           (is_packed ? " packed" : "") +
                           (problem.formats.b.is_transposed ? " transposed" : "");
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
