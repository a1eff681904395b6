// A call of one of the CUTLASS instances for sm_90a: out = act(a b + bias) per group, in bfloat16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/portability.h"

namespace jax_gemm::cuda {

// The arrays, on the device, that describe the groups. A stride is that of the axis that is not
// contiguous, in elements.
struct CutlassTable {
  struct Shape {
    int32_t m;
    int32_t n;
    int32_t k;
  };

  static constexpr int64_t kBytesPerGroup = 7 * sizeof(int64_t) + sizeof(Shape);

  JG_INLINE CutlassTable(void* memory, int64_t groups)
      : a(static_cast<std::byte**>(memory)),
        b(a + groups),
        out(b + groups),
        bias(out + groups),
        a_strides(reinterpret_cast<int64_t*>(bias + groups)),
        b_strides(a_strides + groups),
        out_strides(b_strides + groups),
        shapes(reinterpret_cast<Shape*>(out_strides + groups)) {}

  std::byte** a;
  std::byte** b;
  std::byte** out;
  std::byte** bias;
  int64_t* a_strides;
  int64_t* b_strides;
  int64_t* out_strides;
  Shape* shapes;
};

// How a and b are stored. The result is always [M, N].
enum class CutlassLayout : uint8_t {
  kMkKn,  // The forward pass, or dx with transposed weights.
  kMkNk,  // dx, or the forward pass with transposed weights.
  kKmKn,  // The weight gradient. It has no epilogue, and only the tall tile.
};

inline constexpr int kCutlassShortRows = 64;
inline constexpr int kCutlassTallRows = 128;
inline constexpr int kCutlassCols = 256;
inline constexpr int kCutlassCluster = 2;  // Blocks of tall tiles. CUTLASS needs whole clusters.

// For CUTLASS's own descriptors, of which it keeps a few per SM.
inline constexpr int64_t kCutlassScratchBytes = int64_t{256} << 10;

struct CutlassCall {
  CutlassLayout layout;
  int tile_rows;
  int32_t groups;
  CutlassTable table;
  bool has_bias;
  Epilogue epilogue;  // Only its activation.
  void* scratch;
  int device;
  int sm_count;
};

// Whether this build has the instances. It asks no driver.
bool HasCutlassInstances();

}  // namespace jax_gemm::cuda
