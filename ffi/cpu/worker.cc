#include "cpu/worker.h"

#include <algorithm>
#include <array>

namespace jax_gemm::cpu {
namespace {

// An operand is summed over K by multiplying it with ones, in the same kernel as the product.
constexpr auto kOnes = [] {
  std::array<float, kMaxChunk * kPanel> ones{};
  ones.fill(1);
  return ones;
}();

float* Floats(const Tensor& tensor, int64_t offset) {
  return reinterpret_cast<float*>(tensor.At(offset));
}

bool HoldsDoubles(const Tensor& tensor) {
  return tensor.dtype == DType::kF64 || tensor.dtype == DType::kC128;
}

template <typename T>
const T* IfPresent(const Tensor& tensor, int64_t offset) {
  return tensor.present ? reinterpret_cast<const T*>(tensor.At(offset)) : nullptr;
}

}  // namespace

Worker::Worker(const Problem& problem, const Schedule& schedule, const Kernels& kernels,
               float* scratch, float* shared, std::span<const RunOfK> runs)
    : problem_(problem),
      schedule_(schedule),
      kernels_(kernels),
      arithmetic_(schedule.is_integer ? kernels.integers : kernels.floats),
      multiply_strip_(HoldsDoubles(problem.tensors.a) ? kernels.multiply_doubles
                                                      : arithmetic_.multiply_strip),
      a_(scratch),
      b_(a_ + schedule.worker.a),
      products_(b_ + schedule.worker.b),
      sums_(products_ + schedule.worker.products),
      shared_(shared),
      runs_(runs) {}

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
  PackB(pass, steps);
  if (pass.sums_b) {
    multiply_strip_({.rows = 1,
                     .cols = pass.cols,
                     .depth = steps.size,
                     .a = kOnes.data(),
                     .a_stride = 0,
                     .b = b_,
                     .panel_stride = schedule_.panel_stride(),
                     .c = sums_,
                     .c_stride = 0,
                     .accumulate = steps.begin > 0});
  }
  for (int64_t slab = 0; slab < pass.rows; slab += schedule_.slab_rows) {
    const int64_t rows = Min(schedule_.slab_rows, pass.rows - slab);
    const Rows a = LoadA(problem_.m.Advance(pass.at, slab), rows, steps);
    for (int64_t row = 0; row < rows; row += kernels_.tile_rows) {
      RunStrip(pass, steps, slab + row, Min(kernels_.tile_rows, rows - row),
               {a.data + row * a.stride, a.stride});
    }
  }
}

void Worker::RunStrip(const Pass& pass, Steps steps, int64_t row, int64_t rows, Rows a) const {
  const Tensors& tensors = problem_.tensors;
  Pass part = pass;
  part.at = problem_.m.Advance(pass.at, row);
  part.rows = rows;

  float* c = products_;
  int64_t c_stride = schedule_.product_stride() * problem_.products();
  if (schedule_.sums_in_output) {
    c = Floats(tensors.out[0], part.at[kOut]);
    c_stride = problem_.m.stride[kOut] * schedule_.width;
  } else if (steps.size < problem_.depth()) {
    c += row * c_stride;
  }

  StripArgs strip{
      .rows = rows,
      .cols = pass.cols * schedule_.width,
      .depth = schedule_.Floats(steps.size),
      .a = a.data,
      .a_stride = a.stride,
      .b = b_,
      .panel_stride = ReadsBInPlace() ? kPanel * problem_.n.stride[kB] : schedule_.panel_stride(),
      .c = c,
      .c_stride = c_stride,
      .accumulate = steps.begin > 0};
  for (int i = 0; i < problem_.products(); ++i) {
    strip.b =
        ReadsBInPlace() ? Floats(tensors.b[i], pass.at[kB] + steps.begin * kPanel) : PackedB(i);
    strip.c = c + i * (c_stride / 2);
    multiply_strip_(strip);
  }
  if (pass.sums_a) {
    strip.cols = 1;
    strip.b = kOnes.data();
    strip.c = Floats(tensors.sum[0], part.at[kSum]);
    strip.c_stride = problem_.m.stride[kSum];
    multiply_strip_(strip);
  }
  // Only after the last chunk: an activation of a partial sum would be wrong.
  const bool is_last = steps.begin + steps.size == problem_.depth();
  if (is_last && (problem_.has_epilogue() || !schedule_.sums_in_output)) Finish(part, c, c_stride);
}

void Worker::RunFewRows(const Pass& pass) const {
  const int64_t stride = schedule_.product_stride();
  float* c = products_ + pass.rows * stride;
  for (int64_t k = 0; k < problem_.k.size; k += schedule_.span) {
    MultiplyFewRows(pass, {k, Min(schedule_.span, problem_.k.size - k)}, c, stride, k > 0);
  }
  Finish(pass, c, stride * problem_.products());
}

// The rows of c are `c_stride` apart, and alternate between gate and up.
void Worker::MultiplyFewRows(const Pass& pass, Steps steps, float* c, int64_t c_stride,
                             bool accumulate) const {
  const Rows a = LoadA(pass.at, pass.rows, steps);
  for (int part = 0; part < problem_.products(); ++part) {
    if (problem_.encoding.packed) {
      arithmetic_.multiply_packed_rows({.rows = pass.rows,
                                        .cols = pass.cols,
                                        .depth = steps.size,
                                        .chunk = schedule_.chunk,
                                        .a = a.data,
                                        .a_stride = a.stride,
                                        .b = EncodedB(pass, steps, part),
                                        .c = c + part * c_stride,
                                        .c_stride = c_stride * problem_.products(),
                                        .accumulate = accumulate});
      continue;
    }
    const Tensor& b = problem_.tensors.b[part];
    const Offsets at = problem_.k.Advance(pass.at, steps.begin);
    kernels_.multiply_few_rows(
        {.rows = pass.rows,
         .cols = pass.cols,
         .depth = steps.size,
         .chunk = schedule_.chunk,
         .a = a.data,
         .a_stride = a.stride,
         .b = {b.At(at[kB]), b.dtype, problem_.k.stride[kB], problem_.n.stride[kB]},
         .c = c + part * c_stride,
         .c_stride = c_stride * problem_.products(),
         .partial = products_,
         .partial_stride = schedule_.product_stride(),
         .accumulate = accumulate});
  }
}

void Worker::Combine() const {
  const int64_t stride = schedule_.share_stride();
  for (int64_t k_part = 1; k_part < schedule_.k_parts; ++k_part) {
    for (int64_t row = 0; row < schedule_.rows * problem_.products(); ++row) {
      float* total = shared_ + row * stride;
      const float* share = Share(k_part) + row * stride;
      for (int64_t col = 0; col < schedule_.cols; ++col) total[col] += share[col];
    }
  }
  Pass whole{};
  whole.rows = schedule_.rows;
  whole.cols = schedule_.cols;
  Finish(whole, shared_, stride * problem_.products());
}

// Calls visit(at, done, size) for each evenly strided run of the steps, after `done` of them.
template <typename Visit>
void Worker::ForEachRun(const Offsets& at, Steps steps, const Visit& visit) const {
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
    visit(first, done, size);
    done += size;
  }
  while (done < steps.size) {
    const int64_t index = steps.begin + done;
    const int64_t size = Min(steps.size - done, k.size - index % k.size);
    visit(k.Advance(problem_.outer_k.Advance(at, index / k.size), index % k.size), done, size);
    done += size;
  }
}

Encoded Worker::EncodedB(const Pass& pass, Steps steps, int part) const {
  const Tensors& t = problem_.tensors;
  const int64_t params = pass.at[kBParams];
  return {.data = t.b[part].At(problem_.k.Advance(pass.at, steps.begin)[kB]),
          .dtype = problem_.encoding.b_dtype,
          .packed = problem_.encoding.packed,
          .step_stride = problem_.k.stride[kB],
          .col_stride = problem_.n.stride[kB],
          .scale = problem_.dequantizes_b() ? IfPresent<float>(t.b_scale[part], params) : nullptr,
          .zero_point = IfPresent<int32_t>(t.b_zero_point[part], params),
          .packed_params = problem_.encoding.packed && problem_.block > 0,
          .params_stride = problem_.n.stride[kBParams],
          .block = problem_.block > 0 ? problem_.block : problem_.k.size,
          .block_stride = problem_.block_stride,
          .first_step = steps.begin};
}

Worker::Rows Worker::LoadA(const Offsets& at, int64_t rows, Steps steps) const {
  const Tensor& a = problem_.tensors.a;
  if (!schedule_.packs_a)
    return {Floats(a, at[kA] + steps.begin), problem_.m.stride[kA] * schedule_.width};
  // Each run overwrites the padding of the one before it.
  ForEachRun(at, steps, [&](const Offsets& run, int64_t done, int64_t size) {
    const Matrix source{a.At(run[kA]), a.dtype, problem_.m.stride[kA], problem_.k.stride[kA]};
    if (schedule_.is_integer) {
      return kernels_.widen(
          {.source = source,
           .rows = rows,
           .steps = size,
           .zero_point = IfPresent<int32_t>(problem_.tensors.a_zero_point, at[kAParams]),
           .zero_point_stride = problem_.m.stride[kAParams],
           .packed = a_,
           .row_stride = schedule_.a_stride()});
    }
    const auto pack = problem_.is_wide() ? kernels_.pack_wide_a : kernels_.pack;
    pack({.source = source,
          .rows = rows,
          .cols = size,
          .packed = a_ + schedule_.Floats(done),
          .row_stride = schedule_.a_stride(),
          .panel_stride = kPanel});
  });
  return {a_, schedule_.a_stride()};
}

void Worker::PackB(const Pass& pass, Steps steps) const {
  if (ReadsBInPlace() || steps.size == 0) return;
  for (int part = 0; part < problem_.products(); ++part) {
    if (problem_.is_encoded()) {
      arithmetic_.decode({.b = EncodedB(pass, steps, part),
                          .depth = steps.size,
                          .cols = pass.cols,
                          .packed = PackedB(part),
                          .panel_stride = schedule_.panel_stride()});
      continue;
    }
    const Tensor& b = problem_.tensors.b[part];
    const auto pack = problem_.is_wide() ? kernels_.pack_wide_b : kernels_.pack;
    ForEachRun(pass.at, steps, [&](const Offsets& run, int64_t done, int64_t size) {
      pack({.source = {b.At(run[kB]), b.dtype, problem_.k.stride[kB], problem_.n.stride[kB]},
            .rows = size,
            .cols = pass.cols,
            .packed = PackedB(part) + schedule_.PanelRows(done) * kPanel,
            .row_stride = kPanel,
            .panel_stride = schedule_.panel_stride()});
    });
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

// Packed float32 is already what the micro-kernel reads.
bool Worker::ReadsBInPlace() const {
  return problem_.encoding.packed && problem_.encoding.b_dtype == DType::kF32 &&
         problem_.k.size > 0;
}

float* Worker::PackedB(int part) const { return b_ + part * (schedule_.worker.b / 2); }

float* Worker::Share(int64_t k_part) const {
  return shared_ + k_part * (schedule_.shared_floats / schedule_.k_parts);
}

float* Worker::Sums(int part) const { return sums_ + part * schedule_.group_cols; }

}  // namespace jax_gemm::cpu
