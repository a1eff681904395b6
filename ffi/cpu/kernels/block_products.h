// Products in blocks of integers: A and b share their blocks of K, and both have a scale for each.
//
// The products of a block are summed exactly, in integer registers. That sum, times the two scales,
// is added to the result, block after block. One kernel does this for few rows, on the packed
// words, and for many, on a b that was decoded to bytes. As it never starts a float sum anew, the
// bits do not depend on how K is cut into chunks, as long as those are whole blocks.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/arguments.h"
#include "cpu/kernels/block_bytes.h"
#include "cpu/kernels/parameters.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Without a dot product of bytes, each multiplication needs registers of its own.
template <typename V>
inline constexpr int kBlockTileRows = kHasDotBytes<V> ? V::kTileRows : 4;
inline constexpr int kMaxBlockPass = 4;  // The rows for which packed words are decoded at once.

// Few rows take more columns, so that several sums and several streams from memory are under way.
template <typename V>
constexpr int BlockTileVectors(int64_t rows) {
  return rows <= 2 ? 4 : Max<int>(V::kTileVectors, kPanel / V::kLanes);
}

// Whether elements of so many bits are first summed in 16 bits, and for how many quads. A lane
// gains at most 2 * 15 * 127 from each, so 8 cannot overflow it.
template <typename V, int kBits>
inline constexpr bool kSumsHalves =
    kBits == 4 && !kHasDotBytes<V> && requires(typename V::F x) { V::DotNibbles(x, x, x); };
inline constexpr int64_t kQuadsInHalves = 8;

// A few rows of A, times a few vectors of columns, over some whole blocks.
struct BlockTile {
  int64_t cols;   // From the tile's first column to the last of b. Further vectors repeat that.
  int64_t quads;  // Of K, to the end of a unit.
  int64_t block_quads;
  const float* a;
  int64_t a_stride;
  RowBlocks a_blocks;
  const std::byte* b;
  int64_t b_panel_bytes;
  uint32_t flip;
  const float* table;  // As parameters.h lays it out.
  int64_t table_panel_stride;
  int64_t plane;
  bool has_zero_points;
  bool has_offsets;
  float* c;
  int64_t c_stride;
  bool accumulate;
  // From each packed word to the one to prefetch, in bytes, and how that changes from word to word.
  int64_t ahead = 0;
  int64_t drift = 0;
};

template <typename V, typename Quads, bool kInHalves, int kRows>
class BlockKernel {
 public:
  // The tile starts with a panel.
  [[gnu::noinline]] static void Run(const BlockTile& tile) {
    // The integers fill the registers, so the floats wait in the first-level cache.
    F kept[kRows * kVectors];
    F* results = Opaque(&kept[0]);
    Cursor cursor{.word = 0, .quad = 0, .ahead = tile.ahead};
    const float* table[kVectors];
    JG_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t col = Min(v * V::kLanes, (tile.cols - 1) & -int64_t{V::kLanes});
      cursor.b[v] = Opaque(tile.b + col / kPanel * tile.b_panel_bytes + col % kPanel * 4);
      table[v] = tile.table + col / kPanel * tile.table_panel_stride + col % kPanel;
      JG_UNROLL
      for (int64_t r = 0; r < kRows; ++r) {
        results[r * kVectors + v] =
            tile.accumulate ? V::Load(tile.c + r * tile.c_stride + col) : F{};
      }
    }
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) cursor.a[r] = Opaque(tile.a + r * tile.a_stride);

    for (int64_t block = 0; cursor.quad < tile.quads; ++block) {
      const RowBlock* of_a = tile.a_blocks.first + block;
      Sums sums;
      ForEachSum([&](int r, int v) JG_LAMBDA {
        sums[r][v] = V::Floats(U{} + of_a[r * tile.a_blocks.stride].start);
      });
      SumBlock(tile, Min(cursor.quad + tile.block_quads, tile.quads), cursor, sums);
      AddBlock(tile, of_a, table, block * kPanel, sums, results);
      asm("" : : "r"(results) : "memory");  // Or the compiler would try to keep them in registers.
    }
    ForEachSum([&](int64_t r, int64_t v) JG_LAMBDA {
      if (v * V::kLanes >= tile.cols) return;
      V::Store(tile.c + r * tile.c_stride + v * V::kLanes, results[r * kVectors + v]);
    });
  }

 private:
  using F = typename V::F;
  using U = typename V::U;
  static constexpr int kVectors = BlockTileVectors<V>(kRows);
  static constexpr bool kIsPacked = !std::is_same_v<Quads, DecodedQuads<V>>;
  using Sums = F[kRows][kVectors];  // Their lanes hold integers.

  // A place in K.
  struct Cursor {
    const float* a[kRows] = {};
    const std::byte* b[kVectors] = {};
    int64_t word;  // In bytes.
    int64_t quad;
    int64_t ahead;
  };

  template <typename Visit>
  static JG_INLINE void ForEachSum(const Visit& visit) {
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(r, v);
    }
  }

  static JG_INLINE F Dot(F of_b, F of_a, F sum) {
    if constexpr (kInHalves) {
      return V::DotNibbles(of_b, of_a, sum);
    } else if constexpr (kHasDotBytes<V>) {
      return V::DotBytes(of_b, of_a, sum);
    } else {
      return V::DotSignedBytes(of_b, of_a, sum);
    }
  }

  // Multiplies at least one unit, and goes on up to the quad `end`.
  static JG_INLINE void SumQuads(const BlockTile& tile, int64_t end, Cursor& at, Sums& sums) {
    const U flip = U{} + tile.flip;
    do {
      JG_UNROLL
      for (int word = 0; kIsPacked && word < Quads::kWords; ++word) {
        JG_UNROLL
        for (int v = 0; v < kVectors; v += kPanel / V::kLanes) Prefetch<kToL2>(at.b[v], at.ahead);
        at.ahead += kWordBytes + tile.drift;
      }
      JG_UNROLL
      for (int i = 0; i < Quads::kQuads; ++i) {
        F of_b[kVectors];
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          of_b[v] = V::Floats(Quads::Read(at.b[v] + at.word, i, flip));
        }
        ForEachSum([&](int r, int v) JG_LAMBDA {
          sums[r][v] = Dot(of_b[v], V::Splat(at.a[r][at.quad + i]), sums[r][v]);
        });
      }
      at.word = Opaque(at.word + Quads::kWords * kWordBytes);
      at.quad = Opaque(at.quad + Quads::kQuads);
    } while (at.quad < end);
  }

  static JG_INLINE void SumBlock(const BlockTile& tile, int64_t end, Cursor& at, Sums& sums) {
    if constexpr (kInHalves) {
      do {
        Sums halves = {};
        SumQuads(tile, Min(at.quad + kQuadsInHalves, end), at, halves);
        ForEachSum([&](int r, int v) JG_LAMBDA {
          sums[r][v] = V::DotPairs(halves[r][v], V::Floats(U{} + 0x00010001U), sums[r][v]);
        });
      } while (at.quad < end);
    } else {
      SumQuads(tile, end, at, sums);
    }
  }

  // `at` is the block's place in a plane of the table.
  static JG_INLINE void AddBlock(const BlockTile& tile, const RowBlock* of_a,
                                 const float* const (&table)[kVectors], int64_t at, Sums& sums,
                                 F* results) {
    const int64_t stride = tile.a_blocks.stride;
    const auto parameter = [&](Plane plane, int v)
                               JG_LAMBDA { return V::Load(table[v] + plane * tile.plane + at); };
    if (__builtin_expect(tile.has_zero_points, false)) {
      ForEachSum([&](int r, int v) JG_LAMBDA {
        const U excess = V::Bits(parameter(kZeroPoints, v)) * of_a[r * stride].sum;
        sums[r][v] = V::Floats(V::Bits(sums[r][v]) - excess);
      });
    }
    ForEachSum([&](int r, int v) JG_LAMBDA {
      sums[r][v] = __builtin_convertvector(typename V::S(sums[r][v]), F) * parameter(kScales, v);
    });
    if (__builtin_expect(tile.has_offsets, false)) {
      ForEachSum([&](int r, int v) JG_LAMBDA {
        const auto sum = static_cast<float>(static_cast<int32_t>(of_a[r * stride].sum));
        sums[r][v] = V::Fma(parameter(kOffsets, v), V::Splat(sum), sums[r][v]);
      });
    }
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F scale = V::Splat(of_a[r * stride].scale);
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        results[r * kVectors + v] = V::Fma(sums[r][v], scale, results[r * kVectors + v]);
      }
    }
  }
};

// The micro-kernel, for the panels that DecodeBlocks writes.
template <typename V>
void MultiplyBlockStrip(const StripArgs& args) {
  const OperandFormat& format = *args.b_format;
  BlockTile tile{.cols = 0,
                 .quads = RoundUp(args.steps, StepsPerUnit(format.element)) / 4,
                 .block_quads = format.block / 4,
                 .a = args.a,
                 .a_stride = args.a_stride,
                 .a_blocks = args.a_blocks,
                 .b = nullptr,
                 .b_panel_bytes = args.panel_stride * 4,
                 .flip = 0,
                 .table = nullptr,
                 .table_panel_stride = args.panel_stride,
                 .plane = CeilDiv(args.steps, format.block) * kPanel,
                 .has_zero_points = format.has_zero_point,
                 .has_offsets = format.has_offset,
                 .c = nullptr,
                 .c_stride = args.c_stride,
                 .accumulate = args.accumulate};
  void (*run)(const BlockTile&) = nullptr;
  WithCount<kBlockTileRows<V>>(args.rows, [&]<int kRows>() {
    run = BitsOf(format.element) == 4
              ? &BlockKernel<V, DecodedQuads<V>, kSumsHalves<V, 4>, kRows>::Run
              : &BlockKernel<V, DecodedQuads<V>, false, kRows>::Run;
  });
  for (int64_t col = 0; col < args.cols;
       col += int64_t{BlockTileVectors<V>(args.rows)} * V::kLanes) {
    const float* panel = args.b + col / kPanel * args.panel_stride;
    tile.cols = args.cols - col;
    tile.b = reinterpret_cast<const std::byte*>(panel);
    tile.table = panel + PlaceOfTable(args.steps);
    tile.c = args.c + col;
    run(tile);
  }
}

// Few rows go through a packed b in pieces, each of a few panels and a few blocks. All rows pass
// over a piece while it is in the first-level cache, and meanwhile they fetch the next one.
template <typename V>
void MultiplyPackedBlocks(const PackedRowsArgs& args) {
  constexpr int64_t kPieceSteps = 512;
  constexpr int64_t kPieceBlocks = 32;
  constexpr int64_t kWidth = int64_t{BlockTileVectors<V>(1)} * V::kLanes;
  alignas(kCacheLine) float table[kPlanes * kPieceBlocks * kWidth];
  const Encoded& b = args.b;
  const int64_t blocks = CeilDiv(args.depth, b.block);
  const int64_t pieces = CeilDiv(blocks, Min(CeilDiv(kPieceSteps, b.block), kPieceBlocks));
  const int64_t piece_blocks = CeilDiv(blocks, pieces);
  const int64_t first_block = b.first_step / b.block;
  const int64_t block_bytes = PackedWords(b.dtype, b.block) * kWordBytes;
  const int64_t quads = RoundUp(args.depth, StepsPerUnit(b.dtype)) / 4;
  const int64_t passes = CeilDiv(args.rows, kMaxBlockPass);
  const int64_t pass_rows = CeilDiv(args.rows, passes);
  const int64_t share = kWordBytes / passes;
  BlockTile tile{};
  tile.block_quads = b.block / 4;
  tile.a_stride = args.a_stride;
  tile.b_panel_bytes = b.col_stride * kWordBytes;
  tile.flip = ByteFormOf<V>(b.dtype).flip;
  tile.has_zero_points = b.zero_point.data != nullptr;
  tile.has_offsets = b.offset.data != nullptr;
  tile.c_stride = args.c_stride;
  tile.drift = share - kWordBytes;

  void (*kernels[kMaxBlockPass])(const BlockTile&) = {};
  WithElementBits(b.dtype, [&]<int kBits>() {
    [&]<int... kRows>(std::integer_sequence<int, kRows...>) {
      ((kernels[kRows] =
            &BlockKernel<V, PackedQuads<V, kBits>, kSumsHalves<V, kBits>, kRows + 1>::Run),
       ...);
    }(std::make_integer_sequence<int, kMaxBlockPass>{});
  });

  for (int64_t first = 0; first < args.cols; first += kWidth) {
    const int64_t end = Min(first + kWidth, args.cols);
    for (int64_t block = 0; block < blocks; block += piece_blocks) {
      const int64_t count = Min(piece_blocks, blocks - block);
      // After the last piece of these panels comes the first one of the next.
      const bool is_last = block + count == blocks;
      const int64_t next_blocks = is_last ? kWidth / kPanel * b.params_stride - block : count;
      const int64_t next_bytes = is_last
                                     ? kWidth / kPanel * tile.b_panel_bytes - block * block_bytes
                                     : count * block_bytes;
      for (int64_t col = first; col < end; col += V::kLanes) {
        DecodeParameters<V>(b, {first_block + block, count, col, next_blocks * kPanel}, args.cols,
                            table + PlaceInPanels(col - first, kPlanes * count));
      }
      tile.quads = Min(count * tile.block_quads, quads - block * tile.block_quads);
      tile.plane = count * kPanel;
      tile.table_panel_stride = kPlanes * tile.plane;
      tile.accumulate = args.accumulate || block > 0;
      tile.ahead = next_bytes;
      for (int64_t row = 0; row < args.rows; row += pass_rows) {
        const int64_t rows = Min(pass_rows, args.rows - row);
        tile.a = args.a + row * args.a_stride + block * tile.block_quads;
        tile.a_blocks = args.a_blocks.From(row, block);
        for (int64_t col = first; col < end;
             col += int64_t{BlockTileVectors<V>(rows)} * V::kLanes) {
          tile.cols = args.cols - col;
          tile.b = FirstWord(b, col) + block * block_bytes;
          tile.table = table + (col - first) * kPlanes * count;
          tile.c = args.c + row * args.c_stride + col;
          kernels[rows - 1](tile);
        }
        tile.ahead += count * block_bytes / kWordBytes * share;
      }
    }
  }
}

}  // namespace jax_gemm::cpu
