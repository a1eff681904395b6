// Computes tiles: the one loop nest behind every dtype, layout and instruction set.
#pragma once

#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/schedule.h"

namespace jax_gemm::cpu {

// Consecutive steps of K, from these offsets into a and b on.
struct RunOfK {
  int64_t a;
  int64_t b;
  int64_t size;
};

class Worker {
 public:
  // `scratch` is this worker's own; `shared` holds Schedule::shared_floats. If there are `runs`,
  // K consists of them, and not of the problem's own loops.
  Worker(const Problem& problem, const Schedule& schedule, const Kernels& kernels, float* scratch,
         float* shared, std::span<const RunOfK> runs = {});

  void Run(const Tile& tile) const;

  // The second phase of a schedule that splits K: adds the parts in order, and finishes them.
  void Combine() const;

 private:
  // Rows of a tile that lie in one matrix and share one packing of B.
  struct Pass {
    Offsets at;
    int64_t rows;
    int64_t cols;
    bool sums_a;
    bool sums_b;
  };

  // Steps [begin, begin + size) of the flattened K.
  struct Steps {
    int64_t begin;
    int64_t size;
  };

  // Float rows of A, in place or packed.
  struct Rows {
    const float* data;
    int64_t stride;
  };

  void RunBlocked(const Pass& pass) const;
  void RunFewRows(const Pass& pass) const;
  void MultiplyFewRows(const Pass& pass, Steps steps, float* c, int64_t c_stride,
                       bool accumulate) const;
  void RunChunk(const Pass& pass, Steps steps) const;
  void RunStrip(const Pass& pass, Steps steps, int64_t row, int64_t rows, Rows a) const;
  Encoded EncodedB(const Pass& pass, Steps steps, int part) const;
  Rows LoadA(const Offsets& at, int64_t rows, Steps steps) const;
  void PackB(const Pass& pass, Steps steps) const;
  void Finish(const Pass& part, float* products, int64_t stride) const;
  void StoreSums(const Tile& tile, const Offsets& corner) const;
  bool ReadsBInPlace() const;
  float* PackedB(int part) const;
  float* Share(int64_t k_part) const;
  float* Sums(int part) const;

  template <typename Visit>
  void ForEachRun(const Offsets& at, Steps steps, const Visit& visit) const;

  const Problem& problem_;
  const Schedule& schedule_;
  const Kernels& kernels_;
  const Arithmetic& arithmetic_;
  void (*multiply_strip_)(const StripArgs&);
  float* a_;
  float* b_;
  float* products_;
  float* sums_;
  float* shared_;
  std::span<const RunOfK> runs_;
};

}  // namespace jax_gemm::cpu
