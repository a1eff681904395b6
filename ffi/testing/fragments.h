// Which lane holds which element in mma.sync and ldmatrix, from the PTX manual. fragments_test.cu
// checks these against CuTe's layouts.
#pragma once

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

}  // namespace jax_gemm::testing
