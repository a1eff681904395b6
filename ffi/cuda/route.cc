#include "cuda/route.h"

#include <algorithm>
#include <array>

#include "cuda/hopper/plan.h"
#include "cuda/kernels/layout.h"

namespace jax_gemm::cuda {
namespace {

constexpr int64_t kMinStagedRows = 16;
constexpr int64_t kMaxSlices = 64;
// cuBLASLt does not document this limit, but XLA keeps to it.
constexpr int64_t kMaxLtBatch = 65535;
constexpr int64_t kAuxMultiple = 8;
constexpr int64_t kFloatBytes = sizeof(float);

// A tensor as a column-major matrix, which it is if its rows are contiguous and do not overlap.
std::optional<LtMatrix> Stored(DType dtype, Slot slot, const Axis& rows, const Axis& cols,
                               const Axis& batch) {
  const int64_t ld = cols.size == 1 ? rows.size : cols.stride[slot];
  if ((rows.size > 1 && rows.stride[slot] != 1) || ld < rows.size) return std::nullopt;
  if (std::max({rows.size, cols.size, ld}) > INT32_MAX || batch.stride[slot] < 0)
    return std::nullopt;
  return LtMatrix{ToCuda(dtype), rows.size, cols.size, ld, batch.stride[slot], false};
}

std::optional<LtMatrix> Operand(DType dtype, Slot slot, const Axis& rows, const Axis& cols,
                                const Axis& batch) {
  if (auto matrix = Stored(dtype, slot, rows, cols, batch)) return matrix;
  // NOLINTNEXTLINE(readability-suspicious-call-argument)
  auto matrix = Stored(dtype, slot, cols, rows, batch);
  if (matrix) matrix->transposed = true;
  return matrix;
}

// Everything but c and d.
std::optional<LtProblem> Product(const Problem& problem, const Axis& m, const Axis& batch) {
  const DType dtype = problem.tensors.a.dtype;
  if (problem.depth() == 0 || problem.empty()) return std::nullopt;
  if (problem.tensors.b[0].dtype != dtype || batch.size > kMaxLtBatch) return std::nullopt;
  if (SplitBatch(problem).outer.size() * problem.outer_k.size() > kMaxHostLoop) return std::nullopt;
  const auto a = Operand(dtype, kB, problem.n, problem.k, batch);
  const auto b = Operand(dtype, kA, problem.k, m, batch);
  if (!a || !b) return std::nullopt;
  LtProblem call = PlainCall(problem, dtype);
  call.a = *a;
  call.b = *b;
  call.batch = static_cast<int32_t>(batch.size);
  return call;
}

// Fills in cuBLASLt's epilogue. Each method returns false if it cannot express its part of ours.
class EpilogueMapper {
 public:
  EpilogueMapper(const Problem& problem, const Axis& batch, LtProblem& call)
      : problem_(problem), tensors_(problem.tensors), batch_(batch), call_(call) {}

  bool Backward() {
    const bool sums = problem_.epilogue.sum_of == SumOf::kOutput;
    call_.epilogue = sums ? CUBLASLT_EPILOGUE_DGELU_BGRAD : CUBLASLT_EPILOGUE_DGELU;
    // Its derivative of ReLU wants a bit mask, and not the pre-activation.
    return problem_.epilogue.activation == Activation::kGelu && Aux(tensors_.z[0], kZ) &&
           (!sums || Sum());
  }

  bool OperandSum() {
    const bool of_b = problem_.epilogue.sum_of == SumOf::kB;
    call_.epilogue = of_b ? CUBLASLT_EPILOGUE_BGRADA : CUBLASLT_EPILOGUE_BGRADB;
    return Sum() && (of_b || call_.b.transposed);
  }

  bool Forward() {
    const bool bias = tensors_.bias[0].present;
    const Epilogue& epilogue = problem_.epilogue;
    if (problem_.has_scalars() || (bias && !Bias())) return false;
    if (epilogue.activation == Activation::kGelu && epilogue.aux) {
      call_.epilogue = bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
      return !tensors_.residual.present && Aux(tensors_.aux[0], kOut);
    }
    if (epilogue.aux) return false;
    if (epilogue.activation == Activation::kNone) {
      call_.epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
      return !tensors_.residual.present || Residual();
    }
    // Its ReLU can turn NaN into 0.
    if (epilogue.activation != Activation::kGelu) return false;
    call_.epilogue = bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    // It adds c before the activation, and our residual comes after.
    return !tensors_.residual.present;
  }

 private:
  // Every tensor of its epilogues has d's type.
  std::optional<LtMatrix> LikeOut(const Tensor& tensor, Slot slot) const {
    if (tensor.dtype != tensors_.out[0].dtype) return std::nullopt;
    return Stored(tensor.dtype, slot, problem_.n, problem_.m, batch_);
  }

  bool Bias() const {
    return tensors_.bias[0].dtype == tensors_.out[0].dtype && !IsComplex(tensors_.a.dtype) &&
           (problem_.n.size == 1 || problem_.n.stride[kBias] == 1) &&
           problem_.m.stride[kBias] == 0 && batch_.stride[kBias] == 0;
  }

  bool Sum() const {
    return tensors_.sum[0].dtype == tensors_.out[0].dtype && problem_.batch.rank == 0 &&
           problem_.folded.rank == 0;
  }

  bool Aux(const Tensor& tensor, Slot slot) {
    const auto aux = LikeOut(tensor, slot);
    if (!aux || aux->ld % kAuxMultiple != 0 || aux->batch_stride % kAuxMultiple != 0) return false;
    call_.aux_ld = aux->ld;
    call_.aux_batch_stride = aux->batch_stride;
    return true;
  }

  bool Residual() {
    const auto c = LikeOut(tensors_.residual, kResidual);
    if (c) call_.c = *c;
    call_.adds_c = true;
    return c.has_value();
  }

  const Problem& problem_;
  const Tensors& tensors_;
  const Axis& batch_;
  LtProblem& call_;
};

// Its GELU is too coarse for float32. And on some small, unaligned problems, a 16-bit result with
// an epilogue is off by as much as a second rounding.
bool KeepsAccuracy(const Problem& problem, const LtProblem& call) {
  const Tensors& t = problem.tensors;
  if (SizeOf(t.out[0].dtype) > 2) return problem.epilogue.activation == Activation::kNone;
  const auto is_aligned = [](const LtMatrix& matrix) {
    return (matrix.rows | matrix.ld | matrix.batch_stride) % kAuxMultiple == 0;
  };
  const auto starts_aligned = [](const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % kChunkBytes == 0;
  };
  const int64_t least = SmallestLtEpilogue();
  const int64_t shorter = Min(problem.m.size, problem.n.size);
  return !problem.has_epilogue() ||
         (problem.m.size * problem.n.size >= least && (shorter >= 128 || least == 0) &&
          std::ranges::all_of(std::array{call.a, call.b, call.c, call.d}, is_aligned) &&
          std::ranges::all_of(std::array{t.a, t.b[0], t.residual, t.out[0]}, starts_aligned));
}

int64_t StagedRowBytes(const Problem& problem) {
  return StagedLd(problem) * problem.products() * SizeOf(SumType(problem));
}

int64_t SliceBytes(const Problem& problem) {
  if (problem.epilogue.sum_of != SumOf::kOutput) return 0;
  return SumSize(problem) * problem.outputs() * kFloatBytes;
}

}  // namespace

cudaDataType_t ToCuda(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kS8:
      return CUDA_R_8I;
    case DType::kE4M3:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
    case DType::kS32:
      return CUDA_R_32I;
    case DType::kF64:
      return CUDA_R_64F;
    case DType::kC64:
      return CUDA_C_32F;
    case DType::kC128:
      return CUDA_C_64F;
    default:
      return CUDA_R_32F;
  }
}

LtProblem PlainCall(const Problem& problem, DType dtype) {
  LtProblem call{};
  call.batch = 1;
  if (dtype == DType::kS8) call.compute = CUBLAS_COMPUTE_32I;
  if (dtype == DType::kF64 || dtype == DType::kC128) call.compute = CUBLAS_COMPUTE_64F;
  // Weights that were scaled block by block would be rounded, though no operand is float32.
  const bool may_round =
      problem.allow_tf32 && (problem.block == 0 || problem.tensors.a.dtype == dtype);
  if ((dtype == DType::kF32 || dtype == DType::kC64) && may_round) {
    call.compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  }
  call.fast_accumulation = IsFp8(dtype) && !problem.hints.split_accumulator;
  call.sm_count = problem.hints.sm_count.value_or(0);
  call.autotune = problem.hints.autotune;
  return call;
}

DType SumType(const Problem& problem) {
  return problem.is_wide() ? problem.tensors.a.dtype : DType::kF32;
}

HostLoops SplitBatch(const Problem& problem) {
  HostLoops loops{.outer = problem.folded, .batch = kUnitAxis};
  for (int i = 0; i < problem.batch.rank; ++i) {
    Axis axis = problem.batch.axes[i];
    if (axis.size > loops.batch.size) std::swap(axis, loops.batch);
    if (axis.size != 1) loops.outer.axes[loops.outer.rank++] = axis;
  }
  return loops;
}

std::optional<LtProblem> FusedCall(const Problem& problem, bool with_operand_sum) {
  const Axis batch = SplitBatch(problem).batch;
  const DType out = problem.tensors.out[0].dtype;
  if (problem.epilogue.gated || problem.outer_k.rank > 0 ||
      (out != problem.tensors.a.dtype && out != DType::kF32)) {
    return std::nullopt;
  }
  auto call = Product(problem, problem.m, batch);
  const auto d = Stored(out, kOut, problem.n, problem.m, batch);
  if (!call || !d) return std::nullopt;
  call->c = call->d = *d;
  EpilogueMapper mapper(problem, batch, *call);
  if (with_operand_sum) return mapper.OperandSum() ? call : std::nullopt;
  const bool fits = problem.epilogue.derivative ? mapper.Backward() : mapper.Forward();
  return fits && KeepsAccuracy(problem, *call) ? call : std::nullopt;
}

// Rows of whole 256-byte lines keep every part of the workspace aligned.
int64_t StagedLd(const Problem& problem) {
  return RoundUp(problem.n.size, kWorkspaceAlignment / kFloatBytes);
}

std::optional<LtProblem> StagedCall(const Problem& problem, int64_t count, int64_t rows) {
  Axis batch = SplitBatch(problem).batch;
  Axis m = problem.m;
  batch.size = count;
  m.size = rows;
  const int64_t ld = StagedLd(problem);
  auto call = Product(problem, m, batch);
  if (!call || ld > INT32_MAX) return std::nullopt;
  call->c = call->d = {ToCuda(SumType(problem)), problem.n.size, rows, ld, ld * rows, false};
  return call;
}

std::optional<Staging> PlanStaging(const Problem& problem, int64_t workspace_bytes) {
  if (!StagedCall(problem, 1, problem.m.size)) return std::nullopt;
  Staging staging{};
  staging.lt_bytes = RoundDown(Min(workspace_bytes / 4, kLtWorkspaceBytes), kWorkspaceAlignment);
  if (const int64_t slice = SliceBytes(problem); slice > 0) {
    const int64_t useful = Min(CeilDiv(problem.m.size, kMinStagedRows), kMaxSlices);
    staging.slices = std::clamp<int64_t>(workspace_bytes / 4 / slice, 1, useful);
    staging.partial_bytes = RoundUp(staging.slices * slice, kWorkspaceAlignment);
  }
  const int64_t rows =
      (workspace_bytes - staging.lt_bytes - staging.partial_bytes) / StagedRowBytes(problem);
  if (rows < Min(problem.m.size, kMinStagedRows)) return std::nullopt;
  // Steps of equal size that start on aligned rows.
  const int64_t steps =
      rows >= problem.m.size ? 1 : CeilDiv(problem.m.size, RoundDown(rows, kMinStagedRows));
  staging.rows = Min(RoundUp(CeilDiv(problem.m.size, steps), kMinStagedRows), problem.m.size);
  staging.count = std::clamp<int64_t>(rows / problem.m.size, 1,
                                      Min(SplitBatch(problem).batch.size, kMaxLtBatch));
  return staging;
}

int64_t WorkspaceBytes(const Problem& problem, int64_t limit) {
  if (!StagedCall(problem, 1, problem.m.size)) return 0;
  // Floats, because a product of sizes and bytes may not fit in 64 bits.
  const double staged = static_cast<double>(SplitBatch(problem).batch.size * problem.m.size) *
                        static_cast<double>(StagedRowBytes(problem));
  const double inputs = static_cast<double>(problem.m.size + problem.n.size) *
                        static_cast<double>(problem.k.size * kFloatBytes);
  // cuBLASLt's own use is for the partial sums of a split K, which small problems do not need.
  double bytes = Min(0x1p20 + 16 * staged + inputs, static_cast<double>(kLtWorkspaceBytes));
  // A fused call that finds no algorithm is staged in several steps instead.
  if (!FusedCall(problem, false) || problem.epilogue.derivative) bytes += 2 * staged;
  return static_cast<int64_t>(Min(bytes + kWorkspaceAlignment, static_cast<double>(limit)));
}

std::string Describe(const Problem& problem, int64_t workspace_bytes) {
  const bool sums_operand = problem.sums_operand();
  const int64_t usable = workspace_bytes - kWorkspaceAlignment;
  const auto plan = hopper::MakePlan(problem, usable);
  const std::string on_sm90 = plan ? hopper::Describe(*plan) : "";
  if (FusedCall(problem, sums_operand)) {
    return "cuBLASLt" + (problem.epilogue.derivative ? on_sm90 : "");
  }
  const std::string sum = sums_operand ? " + sum kernel" : "";
  if (FusedCall(problem, false)) return "cuBLASLt" + sum;
  return (PlanStaging(problem, usable) ? "cuBLASLt + epilogue kernel" : "tiled kernel") + on_sm90 +
         sum;
}

}  // namespace jax_gemm::cuda
