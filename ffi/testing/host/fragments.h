// Which lane holds which element in mma.sync, wgmma and ldmatrix, from the PTX manual.
// fragments_test.cu checks these against CuTe's layouts.
#pragma once

#include <cstddef>

namespace jax_gemm::testing {

struct Place {
  int row;
  int col;
};

// A register holds `per` elements: two of 16 bits, or one of TF32.

// Element i of a lane's part of A, which has 16 rows and 8 * per steps of K as its columns.
constexpr Place PlaceInA(int lane, int i, int per) {
  const int reg = i / per;
  return {lane / 4 + reg % 2 * 8, (lane % 4 + reg / 2 * 4) * per + i % per};
}

// B has the steps of K as its rows, and 8 columns.
constexpr Place PlaceInB(int lane, int i, int per) {
  return {(lane % 4 + i / per * 4) * per + i % per, lane / 4};
}

constexpr Place PlaceInC(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// Word i of the 8 that ldmatrix.x4 gives a lane. `row` is the lane whose address it comes from.
constexpr Place PlaceInMatrices(int lane, int i, bool transposed) {
  const int along = lane % 4 * 2 + i % 2;
  const int across = lane / 4;
  return {i / 2 * 8 + (transposed ? along : across), transposed ? across : along};
}

// In shared memory, the 16-byte chunks of each 128 bytes are permuted by the number of those 128.
constexpr size_t Swizzled(size_t address, size_t line_bytes) {
  return address ^ (address / 128 % (line_bytes / 16) * 16);
}

// Where wgmma finds step k of row or column x, in bytes before the 128-byte swizzle. `leading` and
// `stride` are a descriptor's two offsets.
constexpr size_t PlaceInFactor(bool along_k, size_t x, size_t k, size_t leading, size_t stride) {
  return along_k ? x / 8 * stride + x % 8 * 128 + k * 2
                 : x / 64 * leading + k / 8 * stride + k % 8 * 128 + x % 64 * 2;
}

}  // namespace jax_gemm::testing
