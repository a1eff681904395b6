// Runs one of our decoding kernels, with K cut into slices if its tiles alone cannot fill a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/kernels/encoded.h"
#include "cuda/kernels/launch.h"

namespace jax_gemm::cuda {

struct DecodingTile {
  int rows;
  int cols;   // Of both parts of a gated b.
  int depth;  // Of a stage.
};

// With groups, this is an estimate.
int64_t CountTiles(const Problem& problem, DecodingTile tile);

// It depends on the problem and its hints, and not on the device, so that results repeat.
class SlicePlan {
 public:
  // With too little workspace it makes fewer slices, down to one.
  SlicePlan(const Problem& problem, DecodingTile tile, int64_t workspace_bytes);

  int64_t workspace_bytes() const { return slices_ > 1 ? slices_ * slice_bytes_ : 0; }

  // What `explain` prints.
  std::string Name(const Kernel& kernel) const;

  // The problem must be the one that was planned for, here and in Launch.
  SlicedProblem Cut(const Problem& problem, std::byte* workspace) const;

  // `params` is what Cut has returned, or a class derived from that.
  template <typename Params>
  void Launch(const Kernel& kernel, const Params& params, Stream stream) const {
    stream.Launch(kernel, Blocks(params), params);
    if (slices_ > 1) cuda::Launch(SliceSumParams{params}, stream);
  }

 private:
  unsigned Blocks(const Problem& problem) const;

  int64_t tiles_;
  int64_t slices_ = 1;
  int64_t slice_depth_;
  int64_t slice_bytes_ = 0;
};

}  // namespace jax_gemm::cuda
