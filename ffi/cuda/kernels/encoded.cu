#include "cuda/kernels/encoded.h"

#include "cuda/device/encoded_rows.h"
#include "cuda/device/encoded_tiles.h"
#include "cuda/device/tiling.h"

namespace jax_gemm::cuda {
namespace {

// One thread's share of a panel of lines.
class LineCopier {
 public:
  JG_DEVICE LineCopier(const CopyParams& params, const Patch& patch, EncodedRows<kPanel>& rows,
                       int line)
      : params_(params),
        patch_(patch),
        rows_(rows),
        of_a_(params.slot == kA),
        exists_(line < patch.rows),
        line_(Min(line, patch.rows - 1)),
        column_(params.problem, patch, params.part, of_a_ ? 0 : line_) {}

  JG_DEVICE LineInfo Info() const {
    const Problem& problem = params_.problem;
    const DType dtype = of_a_ ? problem.tensors.a.dtype : problem.formats.b.element;
    const int32_t zero_point = of_a_
                                   ? rows_[line_].zero_point
                                   : static_cast<int32_t>(column_.ParamsAt(problem, 0).zero_point);
    return {of_a_ ? rows_[line_].scale : 1, zero_point - (dtype == DType::kU8 ? 128 : 0), 0};
  }

  // Writes the steps from k on at this offset, and adds any integers to the info.
  JG_DEVICE void Copy(int64_t k, int64_t at, LineInfo& info) const {
    const Problem& problem = params_.problem;
    const int64_t depth = exists_ ? problem.k.size : 0;
    const Tensor& to = params_.to;
    if (IsFp8(to.dtype)) {
      const Line line = of_a_ ? RowOfA(problem, patch_, line_) : static_cast<const Line&>(column_);
      *reinterpret_cast<Words<8>*>(to.At(at)) = line.Load<8>(k, depth);
      return;
    }
    Eight x = of_a_ ? rows_.Read(problem, patch_, line_, k)
                    : column_.Adjust(problem, k, column_.Read(problem.formats.b.element, k, depth));
    Run<int8_t, kRunSteps> bytes{};
    JG_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      if (k + i >= depth) {
        x.at[i] = 0;
      } else if (to.dtype == DType::kS8) {
        const int32_t value = static_cast<int32_t>(x.at[i]) + info.zero_point;
        bytes.at[i] = static_cast<int8_t>(value);
        info.sum += value;
      }
    }
    if (to.dtype != DType::kS8) return WriteRun(to, at, x);
    *reinterpret_cast<Run<int8_t, kRunSteps>*>(to.At(at)) = bytes;
  }

 private:
  const CopyParams& params_;
  const Patch& patch_;
  const EncodedRows<kPanel>& rows_;
  bool of_a_;
  bool exists_;
  int line_;
  Column column_;
};

__global__ void __launch_bounds__(kBlockThreads)
    CopyLines(const __grid_constant__ CopyParams params) {
  constexpr int kSide = kPanel;
  static_assert(kSide * kSide == kBlockThreads);
  __shared__ EncodedRows<kPanel> rows;
  __shared__ uint32_t sums[kBlockThreads];
  const Problem& problem = params.problem;
  const bool of_a = params.slot == kA;
  // Neighbouring threads read neighbours.
  const bool along_k =
      problem.k.stride[params.slot] == 1 && (of_a || !problem.formats.b.is_packed());
  const int line = along_k ? Thread() / kSide : Thread() % kSide;
  const int slice = along_k ? Thread() % kSide : Thread() / kSide;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t first = item * kSide;
    const auto count = static_cast<int>(Min<int64_t>(params.lines - first, kSide));
    const Patch patch{(of_a ? problem.m : problem.n).Advance(params.corner, first), count, count,
                      params.first + (of_a ? 0 : first)};
    if (of_a) rows.Build(problem, patch);
    const LineCopier copier(params, patch, rows, line);
    LineInfo info = copier.Info();
    for (int64_t k = int64_t{kRunSteps} * slice; k < params.ld; k += int64_t{kRunSteps} * kSide) {
      copier.Copy(k, (first + line) * params.ld + k, info);
    }
    InShared(sums[Thread()]) = info.sum;
    __syncthreads();
    if (slice == 0) {
      const int step = along_k ? 1 : kSide;
      JG_NO_UNROLL
      for (int i = 1; i < kSide; ++i) info.sum += InShared(sums[Thread() + i * step]);
      params.info[first + line] = info;
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    FinishSums(const __grid_constant__ EncodedEpilogueParams params) {
  const Problem& problem = params.problem;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + Thread(); i < params.rows * params.cols;
       i += int64_t{gridDim.x} * kBlockThreads) {
    const int64_t row = i / params.cols;
    const int64_t col = i % params.cols;
    const Offsets at = problem.n.Advance(problem.m.Advance(params.corner, row), col);
    const Tensor& scale = problem.tensors.a_scale;
    const LineInfo a = params.of_a != nullptr
                           ? params.of_a[row]
                           : LineInfo{scale.present ? scale.Get<float>(at[kAParams]) : 1, 0, 0};
    uint32_t sums[2] = {};
    JG_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (part == problem.products()) break;
      sums[part] = params.sums[part][row * params.ld + col];
      if (!problem.is_integer() || params.of_b[part] == nullptr) continue;
      // The sum of (a - za) (b - zb), from that of a b. It wraps around like the sum itself.
      const LineInfo b = params.of_b[part][col];
      const auto b_zero = static_cast<uint32_t>(b.zero_point);
      const uint32_t centred = b.sum - static_cast<uint32_t>(problem.k.size) * b_zero;
      sums[part] -= b_zero * a.sum + static_cast<uint32_t>(a.zero_point) * centred;
    }
    FinishEncoded(problem, at, sums, a.scale);
  }
}

}  // namespace

const Kernel& EncodedFewRowsKernel() {
  return Named<Problem, ForEachTile<FewRowsTile>>("decoding few-row kernel");
}

const Kernel& EncodedTensorCoreKernel() {
  return Named<Problem, ForEachTile<ManyRowsTile>>("decoding tensor-core kernel");
}

const Kernel& KernelFor(const CopyParams& /*params*/) {
  return Named<CopyParams, CopyLines>("copy kernel");
}

const Kernel& KernelFor(const EncodedEpilogueParams& /*params*/) {
  return Named<EncodedEpilogueParams, FinishSums>("epilogue kernel");
}

}  // namespace jax_gemm::cuda
