#include "cpu/driver/operands.h"

#include <cstring>

namespace jax_gemm::cpu {
namespace {

// So many columns of a transposed b are decoded at once. They stay in the first-level cache.
constexpr int64_t kTransposedCols = 256;

template <typename T>
const T* IfPresent(const Tensor& tensor, int64_t offset) {
  return tensor.present ? reinterpret_cast<const T*>(tensor.At(offset)) : nullptr;
}

Parameter ParameterAt(const Tensor& tensor, int64_t offset) {
  return {IfPresent<std::byte>(tensor, offset), tensor.dtype};
}

void PrefetchRun(const std::byte* first, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
}

}  // namespace

// Calls visit(at, entry, done, size) for each evenly strided run of the steps, after `done` of
// them.
template <typename Visit>
void Operands::ForEachRun(const Offsets& at, Steps steps, const Visit& visit) const {
  const Axis& k = problem_.k;
  int64_t done = 0;
  int64_t before = 0;
  for (auto run = runs_.begin(); run != runs_.end() && done < steps.size; before += run++->size) {
    const int64_t skip = steps.begin + done - before;
    if (skip >= run->size) continue;
    Offsets first = k.Advance(at, skip);
    first.of[kA] += run->a;
    first.of[kB] += run->b;
    const int64_t size = Min(steps.size - done, run->size - skip);
    visit(first, run->entry + skip, done, size);
    done += size;
  }
  while (done < steps.size) {
    const int64_t index = steps.begin + done;
    const int64_t size = Min(steps.size - done, k.size - index % k.size);
    visit(k.Advance(problem_.outer_k.Advance(at, index / k.size), index % k.size), index, done,
          size);
    done += size;
  }
}

// Copies the first `width` elements of the lines that these entries name, as the rows of a matrix.
Matrix Operands::GatherSteps(Slot slot, int64_t at, int64_t entry, int64_t steps,
                             int64_t width) const {
  const Tensor& tensor = slot == kA ? problem_.tensors.a : problem_.tensors.b[0];
  const int64_t along = (slot == kA ? problem_.m : problem_.n).stride[slot];
  const int64_t size = SizeOf(tensor.dtype);
  const auto line = [&](int64_t step) {
    return tensor.At(at + problem_.index.Offset(entry + step));
  };
  auto* first = reinterpret_cast<std::byte*>(gathered_);
  for (int64_t step = 0; along == 1 && step < steps; ++step) PrefetchRun(line(step), width * size);
  for (int64_t step = 0; step < steps; ++step) {
    std::byte* to = first + step * GatheredStride(width) * size;
    const std::byte* from = line(step);
    const int64_t run = along == 1 ? width : 1;
    for (int64_t i = 0; i < width; i += run) {
      std::memcpy(to + i * size, from + i * along * size, run * size);
    }
  }
  return {first, tensor.dtype, GatheredStride(width), 1};
}

// Calls visit(matrix, done, size) for strided matrices whose rows are the steps, `done` of them
// before it. Their `width` columns run along m for a, and along n for b.
template <typename Visit>
void Operands::ForEachMatrix(Slot slot, const Tensor& tensor, const Offsets& at, int64_t width,
                             Steps steps, const Visit& visit) const {
  const int64_t along = (slot == kA ? problem_.m : problem_.n).stride[slot];
  ForEachRun(at, steps, [&](const Offsets& run, int64_t entry, int64_t done, int64_t size) {
    if (!problem_.index.Serves(slot)) {
      return visit({tensor.At(run[slot]), tensor.dtype, problem_.k.stride[slot], along}, done,
                   size);
    }
    for (int64_t step = 0; step < size; step += kGatheredSteps) {
      const int64_t count = Min(kGatheredSteps, size - step);
      visit(GatherSteps(slot, run[slot], entry + step, count, width), done + step, count);
    }
  });
}

Encoded Operands::EncodedB(const Offsets& at, int64_t first_step, int part) const {
  const Tensors& tensors = problem_.tensors;
  const OperandFormat& format = problem_.formats.b;
  const int64_t params = at[kBParams];
  const int64_t outer = format.has_outer_blocks() ? format.OuterAt(params) : 0;
  // Any other scale holds for a whole column, and is applied to the finished sums.
  const bool has_scale = problem_.dequantizes_b() || format.has_blocks();
  const Axis& steps = problem_.b_steps();
  const Axis& columns = problem_.b_columns();
  return {.data = tensors.b[part].At(at[kB]),
          .dtype = format.element,
          .packed = format.is_packed(),
          .step_stride = steps.stride[kB],
          .col_stride = columns.stride[kB],
          .scale = has_scale ? ParameterAt(tensors.b_scale[part], params) : Parameter{},
          .zero_point = ParameterAt(tensors.b_zero_point[part], params),
          .offset = ParameterAt(tensors.b_offset[part], params),
          .packed_params = format.has_packed_params(),
          .params_stride = columns.stride[kBParams],
          .block = format.has_blocks() ? format.block : steps.size,
          .block_stride = format.block_stride,
          .outer_scale = ParameterAt(tensors.b_outer_scale[part], outer),
          .outer_offset = ParameterAt(tensors.b_outer_offset[part], outer),
          .outer_stride = format.outer_blocks,
          .blocks_per_outer = format.has_outer_blocks() ? format.outer_block / format.block : 1,
          .first_step = first_step};
}

NextBlock Operands::BlockOfB(const Offsets& at, int64_t cols, Steps steps, int part) const {
  const Tensor& b = problem_.tensors.b[part];
  const int64_t size = SizeOf(b.dtype);
  const int64_t step_bytes = problem_.k.stride[kB] * size;
  const int64_t col_bytes = problem_.n.stride[kB] * size;
  NextBlock block{.data = b.At(problem_.k.Advance(at, steps.begin)[kB])};
  const auto set_runs = [&](int64_t runs, int64_t bytes, int64_t stride) {
    const bool adjoin = bytes == stride;
    block.runs = adjoin ? 1 : runs;
    block.run_bytes = adjoin ? runs * bytes : bytes;
    // A run that does not start with a line of the cache reaches into one more.
    const auto address = reinterpret_cast<uintptr_t>(block.data);
    if (address % kCacheLine != 0 || stride % kCacheLine != 0) block.run_bytes += kCacheLine;
    block.run_stride = stride;
  };
  if (problem_.formats.b.is_packed() && problem_.formats.b.is_transposed) {
    set_runs(CeilDiv(steps.size, kPanel), cols * col_bytes, kPanel * step_bytes);
  } else if (problem_.formats.b.is_packed()) {
    set_runs(CeilDiv(cols, kPanel), steps.size * step_bytes, kPanel * col_bytes);
  } else if (col_bytes == size) {
    set_runs(steps.size, cols * size, step_bytes);
  } else {
    set_runs(cols, steps.size * size, col_bytes);
  }
  return block;
}

void Operands::PackIndexedRows(const Offsets& at, int64_t first_row, int64_t rows,
                               Steps steps) const {
  const Tensor& a = problem_.tensors.a;
  const int64_t along = problem_.k.stride[kA];
  ForEachRun(at, steps, [&](const Offsets& run, int64_t /*entry*/, int64_t done, int64_t size) {
    const auto line = [&](int64_t row) {
      return a.At(run[kA] + problem_.index.Offset(first_row + row));
    };
    for (int64_t row = 0; row < rows; ++row) {
      arithmetic_.pack_a(
          {.source = {line(row), a.dtype, 0, along},
           .rows = 1,
           .cols = size,
           .packed = packed_a_ + row * schedule_.a_stride() + arithmetic_.layout.FloatsOfA(done),
           .row_stride = schedule_.a_stride(),
           .panel_stride = kPanel,
           .steps_before = done});
      // The processor cannot guess where the rows of the next strip lie.
      if (along == 1 && first_row + rows + row < problem_.m.size) {
        PrefetchRun(line(rows + row), size * SizeOf(a.dtype));
      }
    }
  });
}

Lines Operands::LoadA(const Offsets& at, int64_t first_row, int64_t rows, Steps steps) const {
  const Tensor& a = problem_.tensors.a;
  if (!schedule_.packs_a) {
    return {IfPresent<float>(a, at[kA] + steps.begin),
            problem_.m.stride[kA] * arithmetic_.sum_floats};
  }
  const int64_t stride = schedule_.a_stride();
  if (problem_.index.present() && problem_.ragged == Ragged::kM) {
    PackIndexedRows(at, first_row, rows, steps);
    return {packed_a_, stride};
  }
  // Each run overwrites the padding of the one before it.
  ForEachMatrix(kA, a, at, rows, steps, [&](const Matrix& by_step, int64_t done, int64_t size) {
    arithmetic_.pack_a({.source = {by_step.data, a.dtype, by_step.col_stride, by_step.row_stride},
                        .rows = rows,
                        .cols = size,
                        .packed = packed_a_ + arithmetic_.layout.FloatsOfA(done),
                        .row_stride = stride,
                        .panel_stride = kPanel,
                        .zero_point = ZeroPointsOfA(at),
                        .zero_point_stride = problem_.m.stride[kAParams],
                        .steps_before = done});
  });
  if (problem_.has_fp8_blocks()) ScaleBlocksOfA(at, rows, steps);
  return {packed_a_, stride, BlocksOfA(at, steps)};
}

// A chunk is whole blocks.
void Operands::ScaleBlocksOfA(const Offsets& at, int64_t rows, Steps steps) const {
  const OperandFormat& format = problem_.formats.a;
  const int64_t block = format.block;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t scale_at =
        at[kAParams] + row * problem_.m.stride[kAParams] + format.ParamsOfStep(steps.begin);
    float* values = packed_a_ + row * schedule_.a_stride();
    for (int64_t first = 0; first < steps.size; first += block, scale_at += format.block_stride) {
      const float scale = problem_.tensors.a_scale.Get<float>(scale_at);
      for (int64_t i = first, end = Min(first + block, steps.size); i < end; ++i)
        values[i] *= scale;
    }
  }
}

const float* Operands::LoadOnes(int64_t row, Steps steps) const {
  float* ones = packed_a_ + row * schedule_.a_stride();
  arithmetic_.zero_points->fill_ones(ones, steps.size);
  return ones;
}

// The decoder gives a panel of b's own columns, which here are 16 steps. The packer turns it over.
void Operands::PackTransposedB(const Offsets& at, int64_t first_col, int64_t cols,
                               Steps steps) const {
  alignas(kCacheLine) float decoded[kTransposedCols * kPanel];
  for (int64_t step = 0; step < steps.size; step += kPanel) {
    const int64_t rows = Min(kPanel, steps.size - step);
    const Offsets panel = problem_.k.Advance(at, steps.begin + step);
    for (int64_t col = 0; col < cols; col += kTransposedCols) {
      const int64_t count = Min(kTransposedCols, cols - col);
      arithmetic_.decode_b({.b = EncodedB(problem_.n.Advance(panel, col), first_col + col, 0),
                            .depth = count,
                            .cols = rows,
                            .packed = decoded,
                            .panel_stride = 0});
      arithmetic_.pack_b(
          {.source = {reinterpret_cast<const std::byte*>(decoded), DType::kF32, 1, kPanel},
           .rows = rows,
           .cols = count,
           .packed = packed_b_ + step * kPanel + col / kPanel * schedule_.panel_stride(),
           .row_stride = kPanel,
           .panel_stride = schedule_.panel_stride()});
    }
  }
}

void Operands::PackB(const Offsets& at, int64_t first_col, int64_t cols, Steps steps) const {
  if (ReadsBInPlace() || steps.size == 0) return;
  if (problem_.formats.b.is_transposed) return PackTransposedB(at, first_col, cols, steps);
  for (int part = 0; part < problem_.products(); ++part) {
    if (problem_.is_encoded()) {
      arithmetic_.decode_b({.b = EncodedB(problem_.k.Advance(at, steps.begin), steps.begin, part),
                            .depth = steps.size,
                            .cols = cols,
                            .packed = PackedB(part),
                            .panel_stride = schedule_.panel_stride()});
    } else {
      const Tensor& b = problem_.tensors.b[part];
      ForEachMatrix(kB, b, at, cols, steps, [&](const Matrix& source, int64_t done, int64_t size) {
        arithmetic_.pack_b({.source = source,
                            .rows = size,
                            .cols = cols,
                            .packed = PackedB(part) + arithmetic_.layout.RowsOfB(done) * kPanel,
                            .row_stride = kPanel,
                            .panel_stride = schedule_.panel_stride(),
                            .steps_before = done});
      });
    }
  }
}

Lines Operands::Panels(const Offsets& at, Steps steps, int part) const {
  if (!ReadsBInPlace()) return {PackedB(part), schedule_.panel_stride()};
  return {IfPresent<float>(problem_.tensors.b[part],
                           at[kB] + arithmetic_.layout.RowsOfB(steps.begin) * kPanel),
          kPanel * problem_.n.stride[kB]};
}

const int32_t* Operands::ZeroPointsOfA(const Offsets& at) const {
  return IfPresent<int32_t>(problem_.tensors.a_zero_point, at[kAParams]);
}

// QuantizedRows puts them in the place of a's scales.
RowBlocks Operands::BlocksOfA(const Offsets& at, Steps steps) const {
  const OperandFormat& format = problem_.formats.a;
  if (!problem_.has_integer_blocks()) return {};
  return {IfPresent<RowBlock>(problem_.tensors.a_scale, at[kAParams]) + steps.begin / format.block,
          problem_.m.stride[kAParams] / kRowBlockFloats};
}

// Packed float32 and int8 are already what the micro-kernel reads. The chunks of a deep b of bytes
// may lie so far apart that they would crowd into a few cache sets.
bool Operands::ReadsBInPlace() const {
  const OperandFormat& format = problem_.formats.b;
  const bool takes_bytes = arithmetic_.takes_packed_bytes && problem_.k.size <= 2 * schedule_.chunk;
  const bool suits = format.element == arithmetic_.accumulator || takes_bytes;
  return format.is_packed() && !format.is_transposed && suits && problem_.k.size > 0;
}

float* Operands::PackedB(int part) const { return packed_b_ + part * (schedule_.worker.b / 2); }

}  // namespace jax_gemm::cpu
