#include "cpu/driver/worker.h"

#include <algorithm>

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kMinDeepFloats = 64;  // A chunk of fewer floats of A is shallow.

float* FloatsAt(const Tensor& tensor, int64_t offset) {
  return reinterpret_cast<float*>(tensor.At(offset));
}

}  // namespace

Worker::Worker(const Problem& problem, const Schedule& schedule, const Kernels& kernels,
               float* scratch, float* shared, std::span<const RunOfK> runs)
    : problem_(problem),
      schedule_(schedule),
      kernels_(kernels),
      arithmetic_(*schedule.arithmetic),
      operands_(problem, schedule, scratch, runs),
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
        .first_row = m,
        .rows = std::min({schedule_.pass_rows, tile.row_end - row, problem_.m.size - m}),
        .first_col = tile.col_begin,
        .cols = tile.col_end - tile.col_begin,
        .sums_a = sums_a,
        .sums_b = sums_b && row == 0};
    if (schedule_.path == Path::kBlocked) {
      RunBlocked(pass, tile);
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

void Worker::RunBlocked(const Pass& pass, const Tile& tile) const {
  const int64_t depth = problem_.depth();
  const auto chunk_at = [&](int64_t k) { return Steps{k, Min(schedule_.chunk, depth - k)}; };
  // With K = 0 one empty chunk still zeroes the product and runs the epilogue.
  for (int64_t k = 0; k < Max<int64_t>(depth, 1); k += schedule_.chunk) {
    Block next{};
    if (schedule_.looks_ahead && k + schedule_.chunk < depth) {
      next = {pass.at, pass.cols, chunk_at(k + schedule_.chunk)};
    } else if (tile.next_cols > 0) {
      next = {problem_.n.Advance(problem_.batch.Advance({}, tile.next_batch), tile.next_col),
              tile.next_cols, chunk_at(0)};
    }
    RunChunk(pass, chunk_at(k), next);
  }
}

// Spreads the prefetching of the next block evenly over the micro-kernel's work on this one.
NextBlock Worker::Paced(const Pass& pass, Steps steps, const Block& next, int part) const {
  if (next.cols == 0 || part >= problem_.products()) return {};
  NextBlock next_block = operands_.BlockOfB(next.at, next.cols, next.steps, part);
  const int64_t turns = CeilDiv(pass.rows, arithmetic_.register_rows) *
                        CeilDiv(pass.cols, arithmetic_.register_cols) *
                        Max<int64_t>(arithmetic_.layout.FloatsOfA(steps.size) / kPanel, 1);
  next_block.pace = CeilDiv(next_block.runs * CeilDiv(next_block.run_bytes, kCacheLine), turns);
  return next_block;
}

void Worker::RunChunk(const Pass& pass, Steps steps, const Block& next) const {
  operands_.PackB(pass.at, pass.first_col, pass.cols, steps);
  // An operand is summed over K by multiplying it with ones, in the same kernel as the product.
  if (pass.sums_b) {
    Multiply(1, pass.cols, steps, {arithmetic_.ones, 0}, operands_.Panels(pass.at, steps, 0), sums_,
             0);
  }
  for (int i = 0; schedule_.sums_columns && i < problem_.products(); ++i) {
    Multiply(1, pass.cols, steps, {operands_.LoadOnes(0, steps), 0},
             operands_.Panels(pass.at, steps, i), column_sums_ + i * schedule_.product_stride(), 0);
  }
  NextBlock next_blocks[] = {Paced(pass, steps, next, 0), Paced(pass, steps, next, 1)};
  for (int64_t slab = 0; slab < pass.rows; slab += schedule_.slab_rows) {
    const int64_t rows = Min(schedule_.slab_rows, pass.rows - slab);
    const Lines a =
        operands_.LoadA(problem_.m.Advance(pass.at, slab), pass.first_row + slab, rows, steps);
    for (int64_t row = 0; row < rows; row += arithmetic_.register_rows) {
      RunStrip(pass, steps, slab + row, Min(arithmetic_.register_rows, rows - row), a.From(row),
               next_blocks);
    }
  }
}

void Worker::RunStrip(const Pass& pass, Steps steps, int64_t row, int64_t rows, Lines a,
                      std::span<NextBlock, 2> next_blocks) const {
  const Tensors& tensors = problem_.tensors;
  const auto offset = [&](Slot slot) { return pass.at[slot] + row * problem_.m.stride[slot]; };

  float* products = products_;
  int64_t stride = schedule_.product_stride() * problem_.products();
  if (schedule_.sums_in_output) {
    products = FloatsAt(tensors.out[0], offset(kOut));
    stride = problem_.m.stride[kOut] * arithmetic_.sum_floats;
  } else if (steps.size < problem_.depth()) {
    products += row * stride;
  }

  for (int i = 0; i < problem_.products(); ++i) {
    Multiply(rows, pass.cols, steps, a, operands_.Panels(pass.at, steps, i),
             products + i * (stride / 2), stride, &next_blocks[i]);
  }
  if (pass.sums_a) {
    Multiply(rows, 1, steps, a, {arithmetic_.ones, 0}, FloatsAt(tensors.sum[0], offset(kSum)),
             problem_.m.stride[kSum]);
  }
  // Only after the last chunk: an activation of a partial sum would be wrong.
  if (steps.begin + steps.size < problem_.depth()) return;
  if (schedule_.sums_in_output && !problem_.has_epilogue()) return;
  Pass part{};
  part.at = problem_.m.Advance(pass.at, row);
  part.rows = rows;
  part.cols = pass.cols;
  const bool looks_on = !schedule_.sums_in_output && row + 2 * rows <= pass.rows;
  Finish(part, products, stride, column_sums_, looks_on ? rows : 0);
}

void Worker::Multiply(int64_t rows, int64_t cols, Steps steps, Lines a, Lines b, float* products,
                      int64_t stride, NextBlock* next_block) const {
  // A shallow tile is over before its own lines of the result could arrive. Nothing past scratch is
  // prefetched: it may not be mapped, which costs a walk of the page table each time.
  const int64_t floats = arithmetic_.layout.FloatsOfA(steps.size);
  const bool is_shallow = floats < kMinDeepFloats;
  arithmetic_.multiply_strip({.rows = rows,
                              .cols = cols * arithmetic_.sum_floats,
                              .depth = floats,
                              .a = a.data,
                              .a_stride = a.stride,
                              .b = b.data,
                              .panel_stride = b.stride,
                              .c = products,
                              .c_stride = stride,
                              .accumulate = steps.begin > 0,
                              .a_ahead = schedule_.packs_a ? 0 : rows,
                              .c_ahead = is_shallow && schedule_.sums_in_output ? rows : 0,
                              .steps = steps.size,
                              .a_blocks = a.blocks,
                              .b_format = &problem_.formats.b,
                              .next_block = schedule_.looks_ahead ? next_block : nullptr});
}

void Worker::RunFewRows(const Pass& pass) const {
  const int64_t stride = schedule_.product_stride();
  float* products = products_ + pass.rows * stride;
  for (int64_t k = 0; k < problem_.k.size; k += schedule_.span) {
    MultiplyFewRows(pass, {k, Min(schedule_.span, problem_.k.size - k)}, products, stride, k > 0);
  }
  const int64_t row_stride = stride * problem_.products();
  Finish(pass, products, row_stride, products + pass.rows * row_stride);
}

// The rows of the products are `stride` apart, and alternate between gate and up.
void Worker::MultiplyFewRows(const Pass& pass, Steps steps, float* products, int64_t stride,
                             bool accumulate) const {
  const Lines a = operands_.LoadA(pass.at, pass.first_row, pass.rows, steps);
  if (schedule_.sums_columns) operands_.LoadOnes(pass.rows, steps);
  for (int part = 0; part < problem_.products(); ++part) {
    if (problem_.formats.b.is_packed()) {
      arithmetic_.multiply_packed_rows(
          {.rows = pass.rows + (schedule_.sums_columns ? 1 : 0),
           .cols = pass.cols,
           .depth = steps.size,
           .chunk = schedule_.chunk,
           .a = a.data,
           .a_stride = a.stride,
           .a_blocks = a.blocks,
           .b = operands_.EncodedB(problem_.k.Advance(pass.at, steps.begin), steps.begin, part),
           .c = products + part * stride,
           .c_stride = stride * problem_.products(),
           .accumulate = accumulate});
      continue;
    }
    const Tensor& b = problem_.tensors.b[part];
    const Offsets at = problem_.k.Advance(pass.at, steps.begin);
    arithmetic_.multiply_few_rows(
        {.rows = pass.rows,
         .cols = pass.cols * arithmetic_.sum_floats,
         .depth = steps.size,
         .chunk = schedule_.chunk,
         .a = a.data,
         .a_stride = a.stride,
         .b = {b.At(at[kB]), b.dtype, problem_.k.stride[kB] * arithmetic_.sum_floats,
               problem_.n.stride[kB]},
         .c = products + part * stride,
         .c_stride = stride * problem_.products(),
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

// With gating, the second half of each row of products is up's.
void Worker::Finish(const Pass& part, float* products, int64_t stride, const float* column_sums,
                    int64_t rows_ahead) const {
  FinishArgs args{
      .rows = part.rows,
      .cols = part.cols,
      .products = {products, problem_.products() == 2 ? products + stride / 2 : nullptr},
      .stride = stride,
      .at = part.at,
      .sums = {},
      .rescales = problem_.is_quantized() && !problem_.formats.a.has_blocks() &&
                  !problem_.formats.b.is_transposed,
      .rows_ahead = rows_ahead};
  if (problem_.epilogue.sum_of == SumOf::kOutput) {
    for (int i = 0; i < problem_.outputs(); ++i) args.sums[i] = Sums(i);
  }
  for (int i = 0; column_sums != nullptr && schedule_.sums_columns && i < problem_.products();
       ++i) {
    args.column_sums[i] = column_sums + i * schedule_.product_stride();
    args.moved = arithmetic_.zero_points->Moved(problem_.formats.a.element);
  }
  if (IsFloat(problem_.formats.out.element)) return kernels_.finish(problem_, args);
  if (schedule_.sums_columns) SubtractZeroPoints(args);
  kernels_.finish_linear(problem_, args);
}

// An integer result is never gated.
void Worker::SubtractZeroPoints(const FinishArgs& args) const {
  arithmetic_.zero_points->subtract({.rows = args.rows,
                                     .cols = args.cols,
                                     .moved = args.moved,
                                     .zero_point = operands_.ZeroPointsOfA(args.at),
                                     .zero_point_stride = problem_.m.stride[kAParams],
                                     .column_sums = args.column_sums[0],
                                     .c = args.products[0],
                                     .c_stride = args.stride});
}

void Worker::StoreSums(const Tile& tile, const Offsets& corner) const {
  for (int part = 0; part < problem_.outputs(); ++part) {
    float* to = schedule_.shared_floats == 0
                    ? FloatsAt(problem_.tensors.sum[part], 0)
                    : shared_ + (tile.row_tile * problem_.outputs() + part) * SumSize(problem_);
    for (int64_t col = 0; col < tile.col_end - tile.col_begin; ++col) {
      to[corner[kSum] + col * problem_.n.stride[kSum]] = Sums(part)[col];
    }
  }
}

float* Worker::Share(int64_t k_part) const {
  return shared_ + k_part * (schedule_.shared_floats / schedule_.k_parts);
}

float* Worker::Sums(int part) const { return sums_ + part * schedule_.tile_width; }

}  // namespace jax_gemm::cpu
