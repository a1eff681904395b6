// The routes on which cuBLASLt multiplies a quantised or packed product.
//
// cuBLASLt takes only a few types, contiguous along K. So our copy kernel first decodes, quantises
// or transposes into the workspace whichever operand is not like that, and our epilogue kernel
// applies whatever cuBLASLt cannot: scales, zero points and the epilogue. Both work a slab at a
// time, as slab_plan.cc lays out. The routes differ only in what they ask of cuBLASLt for fp8, and
// in whether it can use tensor cores.
#include <string>
#include <utility>

#include "cuda/kernels/encoded.h"
#include "cuda/kernels/launch.h"
#include "cuda/lt/calls.h"
#include "cuda/routes/decoding.h"
#include "cuda/routes/list.h"
#include "cuda/routes/slab_plan.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {
namespace {

class SlabRun {
 public:
  SlabRun(const Problem& problem, const Slabs& slabs, Workspace workspace, Stream stream)
      : problem_(problem),
        slabs_(slabs),
        stream_(stream),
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
          if (slabs_.copies_a && (col == 0 || rows < problem_.m.size)) {
            Copy(kA, 0, corner, col, rows);
          }
          if (!Multiply(corner, rows, cols)) return false;
        }
      }
    }
    return true;
  }

 private:
  // The information on each line follows the lines of a copy. An operand read in place has none.
  LineInfo* Info(Slot slot, int part) const {
    if (!(slot == kA ? slabs_.copies_a : slabs_.copies_b)) return nullptr;
    const int64_t lines = RoundUp(slot == kA ? slabs_.rows : slabs_.cols, kPanel);
    return reinterpret_cast<LineInfo*>((slot == kA ? a_ : b_[part]) +
                                       lines * slabs_.depth * SizeOf(slabs_.a_type));
  }

  void Copy(Slot slot, int part, const Offsets& corner, int64_t col, int64_t lines) const {
    Launch(CopyParams{.problem = problem_,
                      .corner = corner,
                      .first = col,
                      .lines = lines,
                      .slot = slot,
                      .part = part,
                      .to = slot == kA ? Tensor{a_, slabs_.a_type, true}
                                       : Tensor{b_[part], slabs_.b_type, true},
                      .ld = slabs_.depth,
                      .info = Info(slot, part),
                      .block_lines = slot == kA ? RowsPerCopyBlock(lines) : int{kPanel},
                      .segments = slot == kA ? 1 : slabs_.b_segments},
           stream_);
  }

  LtProblem Call(int64_t rows, int64_t cols) const {
    const auto ld = [&](bool is_copy, const Axis& lines, Slot slot) {
      return is_copy || lines.size == 1 ? slabs_.depth : lines.stride[slot];
    };
    cols = RoundUp(cols, kPanel);
    LtProblem call = PlainCall(problem_, slabs_.a_type);
    call.a = {.type = ToCuda(slabs_.b_type),
              .rows = slabs_.depth,
              .cols = cols,
              .ld = ld(slabs_.copies_b, problem_.n, kB),
              .batch_stride = 0,
              .transposed = true};
    call.b = {.type = ToCuda(slabs_.a_type),
              .rows = slabs_.depth,
              .cols = rows,
              .ld = ld(slabs_.copies_a, problem_.m, kA),
              .batch_stride = 0,
              .transposed = false};
    call.d = {.type = problem_.is_integer() ? CUDA_R_32I : CUDA_R_32F,
              .rows = cols,
              .cols = rows,
              .ld = slabs_.sums_ld(),
              .batch_stride = 0,
              .transposed = false};
    if (slabs_.is_direct) {
      call.d.type = ToCuda(problem_.tensors.out[0].dtype);
      call.d.ld = problem_.m.size == 1 ? cols : problem_.m.stride[kOut];
      if (IsFp8(slabs_.a_type) && HasScaleVectors(problem_)) call.scales = LtScales::kLines;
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
      if (!LtMatmul(Call(rows, cols), pointers, lt_workspace_, stream_)) return false;
    }
    if (slabs_.is_direct) return true;
    Launch(EncodedEpilogueParams{.problem = problem_,
                                 .corner = at,
                                 .rows = rows,
                                 .cols = cols,
                                 .sums = {reinterpret_cast<const uint32_t*>(sums_[0]),
                                          reinterpret_cast<const uint32_t*>(sums_[1])},
                                 .ld = slabs_.sums_ld(),
                                 .of_a = Info(kA, 0),
                                 .of_b = {Info(kB, 0), Info(kB, problem_.products() - 1)},
                                 .b_segments = slabs_.b_segments},
           stream_);
    return true;
  }

  const Problem& problem_;
  const Slabs& slabs_;
  Stream stream_;
  Workspace lt_workspace_;
  std::byte* a_;
  std::byte* b_[2] = {};
  std::byte* sums_[2] = {};
};

std::string PlanName(const Slabs& slabs) {
  return (slabs.copies_a || slabs.copies_b ? "copy kernel + cuBLASLt " : "cuBLASLt ") +
         std::string(NameOf(slabs.b_type)) + (slabs.is_direct ? "" : " + epilogue kernel");
}

// One scale per operand works wherever fp8 does. One per line needs sm_90 and a recent cuBLAS.
bool LtTakesScales(const Problem& problem) {
  return !HasScaleVectors(problem) || (Capability() == 90 && LtTakesScaleModes());
}

// Whether only float32 holds both operands, though a is narrower, and TF32 may not stand in for it.
bool IsWidened(const Problem& problem, const Slabs& slabs) {
  return slabs.a_type == DType::kF32 && problem.tensors.a.dtype != DType::kF32 &&
         PlainCall(problem, slabs.a_type).compute == CUBLAS_COMPUTE_32F;
}

template <Fp8Support kFp8, bool kWidened = false>
std::optional<Plan> PlanSlabRoute(const Problem& problem, int64_t workspace_bytes) {
  const std::optional<Slabs> slabs = PlanSlabs(problem, workspace_bytes, kFp8);
  if (!slabs || IsWidened(problem, *slabs) != kWidened) return std::nullopt;
  return Plan{.name = PlanName(*slabs),
              .launch = [&problem, slabs = *slabs](Workspace workspace, Stream stream) {
                if (kFp8 == Fp8Support::kScales && !LtTakesScales(problem)) return false;
                return SlabRun(problem, slabs, workspace, stream).Run();
              }};
}

// The slabs get three quarters of a workspace, and cuBLASLt the rest.
template <Fp8Support kFp8>
int64_t SlabWorkspace(const Problem& problem, int64_t limit) {
  constexpr int64_t kLeastBytes = int64_t{4} << 20;
  const std::optional<Slabs> slabs = PlanSlabs(problem, limit, kFp8);
  if (!slabs) return 0;
  const int64_t own = slabs->a_bytes + (slabs->b_bytes + slabs->sums_bytes) * problem.products();
  return Max(own + own / 3, kLeastBytes) + kWorkspaceAlignment;
}

constexpr Support kFp8Slabs = {
    .forms = {Form::kEncodedDense},
    .steps = kEncodedSteps,
    .a = {.elements = kFp8Types, .scalings = {Scaling::kNone, Scaling::kGiven}},
    .b = kDecodedB,
    .out = {kFloatTypes}};

constexpr Support kAnySlabs = {.forms = {Form::kEncodedDense},
                               .steps = kEncodedSteps,
                               .a = kDecodedA,
                               .b = kDecodedB,
                               .out = kEncodedOut};

}  // namespace

constexpr Route kLtScaledFp8Slabs = {
    .id = "cuBLASLt scaled fp8 slabs",
    .support = kFp8Slabs,
    .architectures = {.first = 89},
    .multiplies_fp8 = true,
    .workspace = &SlabWorkspace<Fp8Support::kScales>,
    .plan = &PlanSlabRoute<Fp8Support::kScales>,
};

constexpr Route kLtFp8Slabs = {
    .id = "cuBLASLt fp8 slabs",
    .support = kFp8Slabs,
    .architectures = {.first = 89},
    .multiplies_fp8 = true,
    .workspace = &SlabWorkspace<Fp8Support::kProducts>,
    .plan = &PlanSlabRoute<Fp8Support::kProducts>,
};

constexpr Route kLtSlabs = {
    .id = "cuBLASLt slabs",
    .support = kAnySlabs,
    .workspace = &SlabWorkspace<Fp8Support::kNone>,
    .plan = &PlanSlabRoute<Fp8Support::kNone>,
};

constexpr Route kLtWidenedSlabs = {
    .id = "cuBLASLt widened slabs",
    .support = kAnySlabs,
    .uses_tensor_cores = false,
    .workspace = &SlabWorkspace<Fp8Support::kNone>,
    .plan = &PlanSlabRoute<Fp8Support::kNone, true>,
};

}  // namespace jax_gemm::cuda
