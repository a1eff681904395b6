#include "cuda/encoded.h"

#include <utility>

#include "cuda/encoded_route.h"
#include "cuda/kernels/encoded.h"
#include "cuda/route.h"
#include "cuda/routes/attempt.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {
namespace {

class SlabRun {
 public:
  SlabRun(const Problem& problem, const Slabs& slabs, std::span<std::byte> workspace,
          const Attempt& attempt)
      : problem_(problem),
        slabs_(slabs),
        attempt_(attempt),
        lt_workspace_(workspace.first(slabs.lt_bytes)) {
    std::byte* next = workspace.data() + slabs.lt_bytes;
    const auto take = [&](int64_t bytes) { return std::exchange(next, next + bytes); };
    a_ = take(slabs.a_bytes);
    for (int part = 0; part < problem.products(); ++part) {
      b_[part] = take(slabs.b_bytes);
      sums_[part] = take(slabs.sums_bytes);
    }
  }

  bool Run() const {
    for (int64_t index = 0; index < problem_.batch.size(); ++index) {
      const Offsets matrix = problem_.batch.Advance({}, index);
      for (int64_t col = 0; col < problem_.n.size; col += slabs_.cols) {
        const int64_t cols = Min(slabs_.cols, problem_.n.size - col);
        const Offsets top = problem_.n.Advance(matrix, col);
        for (int part = 0; slabs_.copies_b && part < problem_.products(); ++part) {
          Copy(kB, part, top, col, cols);
        }
        for (int64_t row = 0; row < problem_.m.size; row += slabs_.rows) {
          const int64_t rows = Min(slabs_.rows, problem_.m.size - row);
          const Offsets corner = problem_.m.Advance(top, row);
          if (slabs_.copies_a && (col == 0 || rows < problem_.m.size))
            Copy(kA, 0, corner, col, rows);
          if (!Multiply(corner, rows, cols)) return false;
        }
      }
    }
    return true;
  }

 private:
  // It follows the lines of a copy.
  LineInfo* Info(Slot slot, int part) const {
    if (!(slot == kA ? slabs_.copies_a : slabs_.copies_b)) return nullptr;
    const int64_t lines = RoundUp(slot == kA ? slabs_.rows : slabs_.cols, kPanel);
    return reinterpret_cast<LineInfo*>((slot == kA ? a_ : b_[part]) +
                                       lines * slabs_.depth * SizeOf(slabs_.a_type));
  }

  void Copy(Slot slot, int part, const Offsets& corner, int64_t col, int64_t lines) const {
    attempt_.Launch(CopyParams{
        .problem = problem_,
        .corner = corner,
        .first = col,
        .lines = lines,
        .slot = slot,
        .part = part,
        .to = slot == kA ? Tensor{a_, slabs_.a_type, true} : Tensor{b_[part], slabs_.b_type, true},
        .ld = slabs_.depth,
        .info = Info(slot, part)});
  }

  LtProblem Call(int64_t rows, int64_t cols) const {
    const auto ld = [&](bool is_copy, const Axis& lines, Slot slot) {
      return is_copy || lines.size == 1 ? slabs_.depth : lines.stride[slot];
    };
    cols = RoundUp(cols, kPanel);
    LtProblem call = PlainCall(problem_, slabs_.a_type);
    call.a = {
        ToCuda(slabs_.b_type), slabs_.depth, cols, ld(slabs_.copies_b, problem_.n, kB), 0, true};
    call.b = {
        ToCuda(slabs_.a_type), slabs_.depth, rows, ld(slabs_.copies_a, problem_.m, kA), 0, false};
    call.d = {
        problem_.is_integer() ? CUDA_R_32I : CUDA_R_32F, cols, rows, slabs_.sums_ld(), 0, false};
    if (slabs_.is_direct) {
      call.d.type = ToCuda(problem_.tensors.out[0].dtype);
      call.d.ld = problem_.m.size == 1 ? cols : problem_.m.stride[kOut];
      call.has_scale_vectors = IsFp8(slabs_.a_type) && HasScaleVectors(problem_);
    }
    call.c = call.d;
    return call;
  }

  bool Multiply(const Offsets& at, int64_t rows, int64_t cols) const {
    const Tensors& t = problem_.tensors;
    for (int part = 0; part < problem_.products(); ++part) {
      LtPointers pointers{};
      pointers.a = slabs_.copies_b ? b_[part] : t.b[part].At(at[kB]);
      pointers.b = slabs_.copies_a ? a_ : t.a.At(at[kA]);
      pointers.d = slabs_.is_direct ? t.out[0].At(at[kOut]) : sums_[part];
      if (slabs_.is_direct && IsFp8(slabs_.a_type)) {
        pointers.a_scale = t.b_scale[0].At(at[kBParams]);
        pointers.b_scale = t.a_scale.At(at[kAParams]);
      }
      if (!attempt_.Multiply(Call(rows, cols), pointers, lt_workspace_)) return false;
    }
    if (slabs_.is_direct) return true;
    attempt_.Launch(
        EncodedEpilogueParams{.problem = problem_,
                              .corner = at,
                              .rows = rows,
                              .cols = cols,
                              .sums = {reinterpret_cast<const uint32_t*>(sums_[0]),
                                       reinterpret_cast<const uint32_t*>(sums_[1])},
                              .ld = slabs_.sums_ld(),
                              .of_a = Info(kA, 0),
                              .of_b = {Info(kB, 0), Info(kB, problem_.products() - 1)}});
    return true;
  }

  const Problem& problem_;
  const Slabs& slabs_;
  const Attempt& attempt_;
  std::span<std::byte> lt_workspace_;
  std::byte* a_;
  std::byte* b_[2] = {};
  std::byte* sums_[2] = {};
};

Fp8Support SupportFor(const Problem& problem) {
  if (!IsFp8(problem.tensors.a.dtype) || Capability() < 89) return Fp8Support::kNone;
  const bool takes_vectors = Capability() == 90 && LtTakesScaleVectors();
  return takes_vectors || !HasScaleVectors(problem) ? Fp8Support::kScales : Fp8Support::kProducts;
}

}  // namespace

void EncodedGemm(const Problem& problem, std::span<std::byte> workspace, cudaStream_t stream) {
  // After a refusal, cuBLASLt may still multiply fp8 without its scales, or as bfloat16.
  for (int level = static_cast<int>(SupportFor(problem)); level >= 0; --level) {
    const auto slabs = PlanSlabs(problem, std::ssize(workspace), static_cast<Fp8Support>(level));
    const auto route = [&](const Attempt& attempt) {
      return slabs && SlabRun(problem, *slabs, workspace, attempt).Run();
    };
    if (Attempt::Run(problem, stream, route)) return;
  }
  const Kernel& fast = EncodedTensorCoreKernel();
  const bool is_fast = SuitsEncodedTensorCores(problem) && HasTensorCores(fast);
  LaunchOnEverySm(is_fast ? fast : EncodedFewRowsKernel(), problem, stream);
}

}  // namespace jax_gemm::cuda
