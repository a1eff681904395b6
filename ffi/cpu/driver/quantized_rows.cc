#include "cpu/driver/quantized_rows.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

template <typename T>
Tensor TensorOf(const std::unique_ptr<T[]>& array, DType dtype) {
  return {reinterpret_cast<std::byte*>(array.get()), dtype, true};
}

// K is a's last axis, so its rows and their parameters have a's other axes.
template <typename AnyProblem, typename Visit>
void ForEachAxisOfRows(AnyProblem& problem, const Visit& visit) {
  visit(problem.m);
  visit(problem.n);
  for (int i = 0; i < problem.batch.rank; ++i) visit(problem.batch.axes[i]);
}

// Gives a and its parameters the strides of arrays with so many elements for each row.
void LayOutRows(Problem& problem, int64_t values, int64_t parameters) {
  ForEachAxisOfRows(problem, [&](Axis& axis) {
    const int64_t stride = axis.stride[kA] / Max<int64_t>(problem.k.size, 1);
    axis.stride.of[kA] = stride * Max<int64_t>(values, 1);
    axis.stride.of[kAParams] = stride * parameters;
  });
}

// Calls quantize(row) for each row, on as many threads as that is worth.
template <typename Quantize>
void ForEachRow(const Problem& problem, int64_t rows, const Resources& resources,
                const ThreadPool& pool, const Quantize& quantize) {
  const int64_t size = problem.k.size;
  const int64_t per_task = CeilDiv(kElementsPerTask, Max<int64_t>(size, 1));
  const auto run = [&](int64_t task) {
    for (int64_t row = task * per_task; row < Min((task + 1) * per_task, rows); ++row)
      quantize(row);
  };
  const int64_t tasks = CeilDiv(rows, per_task);
  const int64_t workers = Workers(problem, resources, static_cast<double>(rows * size));
  pool.ParallelFor(Min(workers, tasks), tasks, std::cref(run), Helpers::kStay);
}

}  // namespace

QuantizedRows::QuantizedRows(const Problem& problem, const Kernels& kernels,
                             const Resources& resources, const ThreadPool& pool)
    : source_(SourceOf(problem)) {
  if (problem.has_integer_blocks()) {
    QuantizeBlocks(problem, ChooseArithmetic(problem, Path::kBlocked, kernels), resources, pool);
  } else {
    QuantizeWholeRows(problem, kernels, resources, pool);
  }
}

QuantizedRows::Source QuantizedRows::SourceOf(const Problem& problem) {
  int64_t rows = 1;
  ForEachAxisOfRows(problem, [&](const Axis& axis) {
    if (axis.stride[kA] != 0) rows *= axis.size;
  });
  return {.data = problem.tensors.a.data,
          .dtype = problem.tensors.a.dtype,
          .rows = rows,
          .size = problem.k.size,
          .block = problem.formats.a.block,
          .b_dtype = problem.formats.b.element};
}

void QuantizedRows::Restate(Problem& problem) const {
  Tensors& tensors = problem.tensors;
  if (problem.has_integer_blocks()) {
    LayOutRows(problem, source_.size + kRowPadding, problem.formats.a.blocks * kRowBlockFloats);
    tensors.a_scale = TensorOf(blocks_, DType::kF32);
  } else {
    LayOutRows(problem, source_.size, 1);
    tensors.a_scale = TensorOf(scales_, DType::kF32);
    tensors.a_zero_point = TensorOf(zero_points_, DType::kS32);
    problem.formats.a.has_zero_point = true;
  }
  tensors.a = TensorOf(values_, DType::kS8);
  problem.formats.a.scaling = Scaling::kGiven;
}

void QuantizedRows::QuantizeWholeRows(const Problem& problem, const Kernels& kernels,
                                      const Resources& resources, const ThreadPool& pool) {
  const int64_t size = source_.size;
  const int64_t rows = source_.rows;
  values_ = std::make_unique_for_overwrite<int8_t[]>(rows * size);
  scales_ = std::make_unique_for_overwrite<float[]>(rows);
  zero_points_ = std::make_unique_for_overwrite<int32_t[]>(rows);
  const Tensor& a = problem.tensors.a;
  ForEachRow(problem, rows, resources, pool, [&](int64_t row) {
    const RowQuantizer params =
        kernels.quantize_row(a.At(row * size), a.dtype, size, values_.get() + row * size);
    scales_[row] = params.scale;
    zero_points_[row] = params.zero_point;
  });
}

void QuantizedRows::QuantizeBlocks(const Problem& problem, const Arithmetic& arithmetic,
                                   const Resources& resources, const ThreadPool& pool) {
  const int64_t size = source_.size;
  const int64_t rows = source_.rows;
  const int64_t stride = size + kRowPadding;
  const int64_t blocks = problem.formats.a.blocks;
  values_ = std::make_unique_for_overwrite<int8_t[]>(rows * stride);
  blocks_ = std::make_unique_for_overwrite<RowBlock[]>(rows * blocks);
  const Tensor& a = problem.tensors.a;
  ForEachRow(problem, rows, resources, pool, [&](int64_t row) {
    arithmetic.quantize_blocks({.row = a.At(row * size),
                                .dtype = a.dtype,
                                .size = size,
                                .block = source_.block,
                                .b_dtype = source_.b_dtype,
                                .values = values_.get() + row * stride,
                                .blocks = blocks_.get() + row * blocks});
  });
}

}  // namespace jax_gemm::cpu
