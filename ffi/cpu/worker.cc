#include "cpu/worker.h"

#include <algorithm>
#include <array>
#include <bit>

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kShallow = 64;

// An operand is summed over K by multiplying it with ones, in the same kernel as the product.
template <uint32_t kBits>
constexpr auto kFilled = [] {
  std::array<float, kMaxChunk * kPanel> lanes{};
  lanes.fill(std::bit_cast<float>(kBits));
  return lanes;
}();

const float* Ones(Lane lane) {
  return lane == Lane::kTwoBf16 ? kFilled<0x3F803F80>.data() : kFilled<0x3F800000>.data();
}

float* Floats(const Tensor& tensor, int64_t offset) {
  return reinterpret_cast<float*>(tensor.At(offset));
}

bool HoldsDoubles(const Tensor& tensor) {
  return tensor.dtype == DType::kF64 || tensor.dtype == DType::kC128;
}

}  // namespace

Worker::Worker(const Problem& problem, const Schedule& schedule, const Kernels& kernels,
               float* scratch, float* shared, std::span<const RunOfK> runs)
    : problem_(problem),
      schedule_(schedule),
      kernels_(kernels),
      arithmetic_(ArithmeticOf(schedule.lane, kernels)),
      operands_(problem, schedule, kernels, scratch, runs),
      products_(scratch + schedule.worker.a + schedule.worker.b),
      sums_(products_ + schedule.worker.products),
      column_sums_(sums_ + schedule.worker.sums),
      shared_(shared) {}

void Worker::Run(const Tile& tile) const {
  const SumOf sum_of = problem_.epilogue.sum_of;
  const Offsets corner = problem_.n.Advance(problem_.batch.Advance({}, tile.batch), tile.col_begin);
  const bool owns_sum = sum_of != SumOf::kNothing && OwnsOperandSum(problem_.batch, tile.batch);
  const bool sums_a = sum_of == SumOf::kA && owns_sum && tile.col_begin == 0;
  const bool sums_b = sum_of == SumOf::kB && owns_sum && tile.row_begin == 0;
  std::fill_n(sums_, schedule_.worker.sums, 0.0F);

  for (int64_t row = tile.row_begin; row < tile.row_end;) {
    const int64_t m = row % problem_.m.size;
    const Pass pass{
        .at = problem_.m.Advance(problem_.folded.Advance(corner, row / problem_.m.size), m),
        .rows = std::min({schedule_.pass_rows, tile.row_end - row, problem_.m.size - m}),
        .cols = tile.col_end - tile.col_begin,
        .sums_a = sums_a,
        .sums_b = sums_b && row == 0};
    if (schedule_.path == Path::kBlocked) {
      RunBlocked(pass);
    } else if (schedule_.k_parts > 1) {
      const int64_t k = tile.k_part * schedule_.chunk;
      MultiplyFewRows(pass, {k, Min(schedule_.chunk, problem_.k.size - k)},
                      Share(tile.k_part) + tile.col_begin, schedule_.share_stride(), false);
    } else {
      RunFewRows(pass);
    }
    row += pass.rows;
  }
  if (sums_b || sum_of == SumOf::kOutput) StoreSums(tile, corner);
}

void Worker::RunBlocked(const Pass& pass) const {
  const int64_t depth = problem_.depth();
  // With K = 0 one empty chunk still zeroes the product and runs the epilogue.
  for (int64_t k = 0; k < Max<int64_t>(depth, 1); k += schedule_.chunk) {
    RunChunk(pass, {k, Min(schedule_.chunk, depth - k)});
  }
}

void Worker::RunChunk(const Pass& pass, Steps steps) const {
  operands_.PackB(pass.at, pass.cols, steps);
  if (pass.sums_b) {
    Multiply(1, pass.cols, steps, {Ones(schedule_.lane), 0}, operands_.Panels(pass.at, steps, 0),
             sums_, 0);
  }
  for (int i = 0; schedule_.sums_columns && i < problem_.products(); ++i) {
    Multiply(1, pass.cols, steps, {operands_.LoadByteOnes(0, steps), 0},
             operands_.Panels(pass.at, steps, i), column_sums_ + i * schedule_.product_stride(), 0);
  }
  for (int64_t slab = 0; slab < pass.rows; slab += schedule_.slab_rows) {
    const int64_t rows = Min(schedule_.slab_rows, pass.rows - slab);
    const Lines a = operands_.LoadA(problem_.m.Advance(pass.at, slab), rows, steps);
    for (int64_t row = 0; row < rows; row += schedule_.tile_rows) {
      RunStrip(pass, steps, slab + row, Min(schedule_.tile_rows, rows - row),
               {a.data + row * a.stride, a.stride});
    }
  }
}

void Worker::RunStrip(const Pass& pass, Steps steps, int64_t row, int64_t rows, Lines a) const {
  const Tensors& tensors = problem_.tensors;
  const auto offset = [&](Slot slot) { return pass.at[slot] + row * problem_.m.stride[slot]; };

  float* c = products_;
  int64_t c_stride = schedule_.product_stride() * problem_.products();
  if (schedule_.sums_in_output) {
    c = Floats(tensors.out[0], offset(kOut));
    c_stride = problem_.m.stride[kOut] * schedule_.width;
  } else if (steps.size < problem_.depth()) {
    c += row * c_stride;
  }

  for (int i = 0; i < problem_.products(); ++i) {
    Multiply(rows, pass.cols, steps, a, operands_.Panels(pass.at, steps, i), c + i * (c_stride / 2),
             c_stride);
  }
  if (pass.sums_a) {
    Multiply(rows, 1, steps, a, {Ones(schedule_.lane), 0}, Floats(tensors.sum[0], offset(kSum)),
             problem_.m.stride[kSum]);
  }
  // Only after the last chunk: an activation of a partial sum would be wrong.
  if (steps.begin + steps.size < problem_.depth()) return;
  if (schedule_.sums_in_output && !problem_.has_epilogue()) return;
  Pass part{};
  part.at = problem_.m.Advance(pass.at, row);
  part.rows = rows;
  part.cols = pass.cols;
  if (schedule_.sums_columns) SubtractZeroPoints(part, c, c_stride, column_sums_);
  Finish(part, c, c_stride);
}

void Worker::Multiply(int64_t rows, int64_t cols, Steps steps, Lines a, Lines b, float* c,
                      int64_t c_stride) const {
  const bool in_pairs = schedule_.lane == Lane::kTwoBf16;
  auto multiply = in_pairs ? kernels_.pairs->multiply_strip : arithmetic_.multiply_strip;
  if (HoldsDoubles(problem_.tensors.a)) multiply = kernels_.multiply_doubles;
  // A shallow tile is over before its own lines of the result could arrive. Nothing past scratch is
  // prefetched: it may not be mapped, which costs a walk of the page table each time.
  const bool is_shallow = schedule_.Floats(steps.size) < kShallow;
  multiply({.rows = rows,
            .cols = cols * schedule_.width,
            .depth = in_pairs ? CeilDiv(steps.size, 2) : schedule_.Floats(steps.size),
            .a = a.data,
            .a_stride = a.stride,
            .b = b.data,
            .panel_stride = b.stride,
            .c = c,
            .c_stride = c_stride,
            .accumulate = steps.begin > 0,
            .a_ahead = schedule_.packs_a ? 0 : rows,
            .c_ahead = is_shallow && schedule_.sums_in_output ? rows : 0});
}

void Worker::RunFewRows(const Pass& pass) const {
  const int64_t stride = schedule_.product_stride();
  float* c = products_ + pass.rows * stride;
  for (int64_t k = 0; k < problem_.k.size; k += schedule_.span) {
    MultiplyFewRows(pass, {k, Min(schedule_.span, problem_.k.size - k)}, c, stride, k > 0);
  }
  const int64_t row_stride = stride * problem_.products();
  if (schedule_.sums_columns) SubtractZeroPoints(pass, c, row_stride, c + pass.rows * row_stride);
  Finish(pass, c, row_stride);
}

// The rows of c are `c_stride` apart, and alternate between gate and up.
void Worker::MultiplyFewRows(const Pass& pass, Steps steps, float* c, int64_t c_stride,
                             bool accumulate) const {
  const Lines a = operands_.LoadA(pass.at, pass.rows, steps);
  if (schedule_.sums_columns) operands_.LoadByteOnes(pass.rows, steps);
  for (int part = 0; part < problem_.products(); ++part) {
    if (problem_.encoding.packed) {
      arithmetic_.multiply_packed_rows({.rows = pass.rows + (schedule_.sums_columns ? 1 : 0),
                                        .cols = pass.cols,
                                        .depth = steps.size,
                                        .chunk = schedule_.chunk,
                                        .a = a.data,
                                        .a_stride = a.stride,
                                        .b = operands_.EncodedB(pass.at, steps, part),
                                        .c = c + part * c_stride,
                                        .c_stride = c_stride * problem_.products(),
                                        .accumulate = accumulate});
      continue;
    }
    const Tensor& b = problem_.tensors.b[part];
    const Offsets at = problem_.k.Advance(pass.at, steps.begin);
    const auto multiply =
        HoldsDoubles(b) ? kernels_.multiply_few_doubles : kernels_.multiply_few_rows;
    multiply({.rows = pass.rows,
              .cols = pass.cols * schedule_.width,
              .depth = steps.size,
              .chunk = schedule_.chunk,
              .a = a.data,
              .a_stride = a.stride,
              .b = {b.At(at[kB]), b.dtype, problem_.k.stride[kB] * schedule_.width,
                    problem_.n.stride[kB]},
              .c = c + part * c_stride,
              .c_stride = c_stride * problem_.products(),
              .partial = products_,
              .partial_stride = schedule_.product_stride(),
              .accumulate = accumulate});
  }
}

void Worker::Combine(int64_t col_begin, int64_t col_end) const {
  const int64_t stride = schedule_.share_stride();
  for (int64_t k_part = 1; k_part < schedule_.k_parts; ++k_part) {
    for (int64_t row = 0; row < schedule_.rows * problem_.products(); ++row) {
      float* total = shared_ + row * stride;
      const float* share = Share(k_part) + row * stride;
      for (int64_t col = col_begin; col < col_end; ++col) total[col] += share[col];
    }
  }
  Pass part{};
  part.at = problem_.n.Advance({}, col_begin);
  part.rows = schedule_.rows;
  part.cols = col_end - col_begin;
  Finish(part, shared_ + col_begin, stride * problem_.products());
}

void Worker::SubtractZeroPoints(const Pass& part, float* products, int64_t stride,
                                const float* column_sums) const {
  for (int i = 0; i < problem_.products(); ++i) {
    kernels_.bytes->subtract_zero_points(
        {.rows = part.rows,
         .cols = part.cols,
         .a_dtype = problem_.tensors.a.dtype,
         .zero_point = operands_.ZeroPointsOfA(part.at),
         .zero_point_stride = problem_.m.stride[kAParams],
         .column_sums = column_sums + i * schedule_.product_stride(),
         .c = products + i * (stride / 2),
         .c_stride = stride});
  }
}

// With gating, the second half of each row of products is up's.
void Worker::Finish(const Pass& part, float* products, int64_t stride) const {
  FinishArgs args{
      .rows = part.rows,
      .cols = part.cols,
      .products = {products, problem_.products() == 2 ? products + stride / 2 : nullptr},
      .stride = stride,
      .at = part.at,
      .sums = {}};
  if (problem_.epilogue.sum_of == SumOf::kOutput) {
    for (int i = 0; i < problem_.outputs(); ++i) args.sums[i] = Sums(i);
  }
  if (!IsFloat(problem_.tensors.out[0].dtype)) return kernels_.finish_linear(problem_, args);
  if (!IsFloat(problem_.encoding.b_dtype) || problem_.tensors.a_scale.present)
    kernels_.rescale(problem_, args);
  kernels_.finish(problem_, args);
}

void Worker::StoreSums(const Tile& tile, const Offsets& corner) const {
  for (int part = 0; part < problem_.outputs(); ++part) {
    float* to = schedule_.shared_floats == 0
                    ? Floats(problem_.tensors.sum[part], 0)
                    : shared_ + (tile.row_group * problem_.outputs() + part) * SumSize(problem_);
    for (int64_t col = 0; col < tile.col_end - tile.col_begin; ++col) {
      to[corner[kSum] + col * problem_.n.stride[kSum]] = Sums(part)[col];
    }
  }
}

float* Worker::Share(int64_t k_part) const {
  return shared_ + k_part * (schedule_.shared_floats / schedule_.k_parts);
}

float* Worker::Sums(int part) const { return sums_ + part * schedule_.group_cols; }

}  // namespace jax_gemm::cpu
