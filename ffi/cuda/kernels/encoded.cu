#include "cuda/kernels/encoded.h"

#include "cuda/device/encoded_rows.h"
#include "cuda/device/encoded_tiles.h"
#include "cuda/device/slices.h"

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

// Left to itself, the compiler would spill registers to fit a fourth block on an SM.
__global__ void __launch_bounds__(kBlockThreads, 3)
    CopyLines(const __grid_constant__ CopyParams params) {
  __shared__ EncodedRows<kPanel> rows;
  __shared__ uint32_t sums[kBlockThreads];
  const Problem& problem = params.problem;
  const bool of_a = params.slot == kA;
  // A team of threads shares a line, and neighbouring threads read neighbours.
  const bool along_k =
      problem.k.stride[params.slot] == 1 && (of_a || !problem.formats.b.is_packed());
  const int team = kBlockThreads / params.block_lines;
  const int line = along_k ? Thread() / team : Thread() % params.block_lines;
  const int member = along_k ? Thread() % team : Thread() / params.block_lines;
  const int64_t turn = int64_t{kRunSteps} * team;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t first = item / params.segments * params.block_lines;
    const int64_t segment = item % params.segments;
    const auto count = static_cast<int>(Min<int64_t>(params.lines - first, params.block_lines));
    const Patch patch{(of_a ? problem.m : problem.n).Advance(params.corner, first), count, count,
                      params.first + (of_a ? 0 : first)};
    if (of_a) rows.Build(problem, patch);
    const LineCopier copier(params, patch, rows, line);
    LineInfo info = copier.Info();
    // The segments of a line interleave.
    for (int64_t k = segment * turn + int64_t{kRunSteps} * member; k < params.ld;
         k += params.segments * turn) {
      copier.Copy(k, (first + line) * params.ld + k, info);
    }
    InShared(sums[Thread()]) = info.sum;
    __syncthreads();
    if (member == 0) {
      const int step = along_k ? 1 : params.block_lines;
      JG_NO_UNROLL
      for (int i = 1; i < team && params.to.dtype == DType::kS8; ++i) {
        info.sum += InShared(sums[Thread() + i * step]);
      }
      params.info[(first + line) * params.segments + segment] = info;
    }
    __syncthreads();
  }
}

// A block finishes a run of columns in one row.
__global__ void __launch_bounds__(kBlockThreads)
    AddSlices(const __grid_constant__ SliceSumParams params) {
  const SlicedProblem& problem = params.problem;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t row = item / params.col_tiles();
    const int64_t col = item % params.col_tiles() * kBlockThreads + Thread();
    const Offsets start =
        problem.m.Advance(problem.batch.Advance({}, row / problem.m.size), row % problem.m.size);
    const RowNote& note = NoteOf(problem, start, 0);
    if (col >= problem.n.size || note.group < 0) continue;
    uint32_t sums[2] = {};
    JG_UNROLL
    for (int part = 0; part < 2; ++part) {
      if (part == problem.products()) break;
      for (int64_t slice = 0; slice < problem.slices; ++slice) {
        sums[part] = AddSums(SumsIntegers(problem), sums[part],
                             problem.Partials(slice, part)[start[kSum] + col]);
      }
    }
    const Offsets at = problem.groups.axis.Advance(problem.n.Advance(start, col), note.group);
    const Tensor& scale = problem.tensors.a_scale;
    const float given = scale.present ? scale.Get<float>(at[kAParams]) : 1;
    FinishEncoded(problem, at, sums, problem.formats.a.is_dynamic() ? note.scale : given);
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
      const LineInfo* segments = params.of_b[part] + col * params.b_segments;
      LineInfo b = segments[0];
      JG_NO_UNROLL
      for (int segment = 1; segment < params.b_segments; ++segment) b.sum += segments[segment].sum;
      const auto b_zero = static_cast<uint32_t>(b.zero_point);
      const uint32_t centred = b.sum - static_cast<uint32_t>(problem.k.size) * b_zero;
      sums[part] -= b_zero * a.sum + static_cast<uint32_t>(a.zero_point) * centred;
    }
    FinishEncoded(problem, at, sums, a.scale);
  }
}

}  // namespace

const Kernel& EncodedFewRowsKernel() {
  return Named<SlicedProblem, ForEachSlice<FewRowsTile>>("decoding few-row kernel");
}

const Kernel& EncodedTensorCoreKernel() {
  return Named<SlicedProblem, ForEachSlice<ManyRowsTile>>("decoding tensor-core kernel");
}

const Kernel& KernelFor(const SliceSumParams& /*params*/) {
  return Named<SliceSumParams, AddSlices>("slice sum kernel");
}

const Kernel& KernelFor(const CopyParams& /*params*/) {
  return Named<CopyParams, CopyLines>("copy kernel");
}

const Kernel& KernelFor(const EncodedEpilogueParams& /*params*/) {
  return Named<EncodedEpilogueParams, FinishSums>("epilogue kernel");
}

}  // namespace jax_gemm::cuda
