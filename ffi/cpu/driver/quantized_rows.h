// Dynamic quantisation: a's rows as int8, each with a scale and a zero point of its own, or
// else with a scale for each of b's blocks.
//
// A row's scale depends on all of its elements, and a packer sees only one chunk of them. So the
// rows are quantised before the product starts. From then on, the problem is one whose a came
// quantised.
#pragma once

#include <cstdint>
#include <memory>

#include "core/problem.h"
#include "cpu/arithmetic.h"
#include "cpu/driver/schedule.h"
#include "cpu/system/parallel.h"

namespace jax_gemm::cpu {

class QuantizedRows {
 public:
  QuantizedRows(const Problem& problem, const Kernels& kernels, const Resources& resources,
                const ThreadPool& pool);

  // Whether another problem would quantise the same rows in the same way.
  bool Serve(const Problem& problem) const { return SourceOf(problem) == source_; }

  // Restates a problem that they serve in terms of these rows, so it must not outlive them.
  void Restate(Problem& problem) const;

 private:
  // All that the quantised rows depend on.
  struct Source {
    const std::byte* data;
    DType dtype;
    int64_t rows;
    int64_t size;
    int64_t block;  // It is 0 for whole rows.
    DType b_dtype;

    bool operator==(const Source&) const = default;
  };

  static Source SourceOf(const Problem& problem);

  void QuantizeWholeRows(const Problem& problem, const Kernels& kernels, const Resources& resources,
                         const ThreadPool& pool);
  void QuantizeBlocks(const Problem& problem, const Arithmetic& arithmetic,
                      const Resources& resources, const ThreadPool& pool);

  Source source_;
  std::unique_ptr<int8_t[]> values_;
  std::unique_ptr<float[]> scales_;
  std::unique_ptr<int32_t[]> zero_points_;
  std::unique_ptr<RowBlock[]> blocks_;
};

}  // namespace jax_gemm::cpu
