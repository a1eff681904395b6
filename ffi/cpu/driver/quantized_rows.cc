#include "cpu/driver/quantized_rows.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

template <typename T>
Tensor TensorOf(const std::unique_ptr<T[]>& array, DType dtype) {
  return {reinterpret_cast<std::byte*>(array.get()), dtype, true};
}

}  // namespace

QuantizedRows::QuantizedRows(Problem& problem, const Kernels& kernels, const Resources& resources,
                             const ThreadPool& pool) {
  // K is a's last axis, so the parameters have a's other axes.
  const int64_t size = problem.k.size;
  int64_t rows = 1;
  const auto adopt = [&](Axis& axis) {
    axis.stride.of[kAParams] = axis.stride[kA] / Max<int64_t>(size, 1);
    if (axis.stride[kA] != 0) rows *= axis.size;
  };
  adopt(problem.m);
  adopt(problem.n);
  for (int i = 0; i < problem.batch.rank; ++i) adopt(problem.batch.axes[i]);

  values_ = std::make_unique_for_overwrite<int8_t[]>(rows * size);
  scales_ = std::make_unique_for_overwrite<float[]>(rows);
  zero_points_ = std::make_unique_for_overwrite<int32_t[]>(rows);
  Tensors& tensors = problem.tensors;
  const int64_t per_task = CeilDiv(kElementsPerTask, Max<int64_t>(size, 1));
  const auto run = [&](int64_t task) {
    for (int64_t row = task * per_task; row < Min((task + 1) * per_task, rows); ++row) {
      const RowQuantizer params = kernels.quantize_row(tensors.a.At(row * size), tensors.a.dtype,
                                                       size, values_.get() + row * size);
      scales_[row] = params.scale;
      zero_points_[row] = params.zero_point;
    }
  };
  const int64_t tasks = CeilDiv(rows, per_task);
  const int64_t workers = Workers(problem, resources, static_cast<double>(rows * size));
  pool.ParallelFor(Min(workers, tasks), tasks, std::cref(run));

  tensors.a = TensorOf(values_, DType::kS8);
  tensors.a_scale = TensorOf(scales_, DType::kF32);
  tensors.a_zero_point = TensorOf(zero_points_, DType::kS32);
  problem.formats.a.scaling = Scaling::kGiven;
  problem.formats.a.has_zero_point = true;
}

}  // namespace jax_gemm::cpu
