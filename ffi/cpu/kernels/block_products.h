// Products in blocks of integers: A and b share their blocks of K, and both have a scale for each.
//
// The products of a block are summed exactly, in integer registers. That sum, times the two scales,
// is added to the result, block after block. One kernel does this for few rows, on the packed
// words, and for many, on a b that was decoded to bytes. As it never starts a float sum anew, the
// bits do not depend on how K is cut into chunks, as long as those are whole blocks.
//
// Most formats are plain: their blocks are whole runs, and have a scale but no other parameter. For
// those the kernel is compiled once more, with its loop over a run unrolled. On packed words it
// then reads the scales as they are stored, and needs no table.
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

// The sums that the registers hold beside the operands.
template <typename V>
inline constexpr int kSumRegisters = V::kTileRows * V::kTileVectors;

// The rows for which packed words are decoded at once, which takes further registers.
template <typename V>
inline constexpr int kMaxBlockPass = kSumRegisters<V> >= 24 ? kBlockTileRows<V> : 4;

// Few rows take more columns, so that several sums and several streams from memory are under way.
// More rows take fewer, down to a panel, so that their floats fit the registers too.
template <typename V>
constexpr int BlockTileVectors(int64_t rows) {
  if (rows <= 2) return 4;
  const bool fit = 2 * rows <= V::kTileRows;
  return Max<int>(fit ? V::kTileVectors : V::kTileVectors / 2, kPanel / V::kLanes);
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
  Parameter table;  // As parameters.h lays it out, or for a plain format just the scales.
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
  int64_t table_ahead = 0;  // Likewise for the scales of a plain format.
};

template <typename V, typename Quads, bool kInHalves, int kRows, bool kIsPlain>
class BlockKernel {
 public:
  // The tile starts with a panel.
  [[gnu::noinline]] static void Run(const BlockTile& tile) {
    F kept[kRows * kVectors];
    F* results = kept;
    if (!kResultsFit) results = Opaque(results);
    const int64_t scale_size = kReadsStoredScales ? SizeOf(tile.table.dtype) : 4;
    Cursor cursor{.word = 0, .quad = 0, .ahead = tile.ahead};
    const std::byte* table[kVectors];
    JG_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const uint64_t col = Min(v * V::kLanes, (tile.cols - 1) & -int64_t{V::kLanes});
      cursor.b[v] = Opaque(tile.b + col / kPanel * tile.b_panel_bytes + col % kPanel * 4);
      table[v] =
          tile.table.data + (col / kPanel * tile.table_panel_stride + col % kPanel) * scale_size;
      JG_UNROLL
      for (int64_t r = 0; r < kRows; ++r) {
        results[r * kVectors + v] =
            tile.accumulate ? V::Load(tile.c + r * tile.c_stride + col) : F{};
      }
    }
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) cursor.a[r] = Opaque(tile.a + r * tile.a_stride);

    const RowBlock* of_a = tile.a_blocks.first;
    for (int64_t at = 0; cursor.quad < tile.quads; ++of_a, at += kPanel * scale_size) {
      Sums sums;
      ForEachSum([&](int r, int v) JG_LAMBDA {
        sums[r][v] = V::Floats(U{} + of_a[r * tile.a_blocks.stride].start);
      });
      const int64_t end = cursor.quad + tile.block_quads;
      SumBlock(tile, kIsPlain ? end : Min(end, tile.quads), cursor, sums);
      AddBlock(tile, of_a, table, at, sums, results);
      // Or the compiler would try to keep them in registers.
      if (!kResultsFit) asm("" : : "r"(results) : "memory");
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
  static constexpr bool kReadsStoredScales = kIsPlain && kIsPacked;
  static constexpr int kUnits = kIsPlain ? kRunSteps / 4 / Quads::kQuads : 1;  // In one iteration.
  // If the integers fill the registers, the floats wait in the first-level cache.
  static constexpr bool kResultsFit = (kInHalves ? 3 : 2) * kRows * kVectors <= kSumRegisters<V>;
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

  // Multiplies at least one unit or run, and goes on up to the quad `end`.
  static JG_INLINE void SumQuads(const BlockTile& tile, int64_t end, Cursor& at, Sums& sums) {
    const U flip = U{} + tile.flip;
    do {
      JG_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        const int64_t first = int64_t{unit} * Quads::kWords * kWordBytes;
        JG_UNROLL
        for (int word = 0; kIsPacked && word < Quads::kWords; ++word) {
          JG_UNROLL
          for (int v = 0; v < kVectors; v += kPanel / V::kLanes) {
            Prefetch<kToL2>(at.b[v], at.ahead);
          }
          at.ahead = Opaque(at.ahead + kWordBytes + tile.drift);
        }
        JG_UNROLL
        for (int i = 0; i < Quads::kQuads; ++i) {
          F of_b[kVectors];
          JG_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            of_b[v] = V::Floats(Quads::Read(at.b[v] + at.word + first, i, flip));
          }
          ForEachSum([&](int r, int v) JG_LAMBDA {
            const F of_a = V::Splat(at.a[r][at.quad + unit * Quads::kQuads + i]);
            sums[r][v] = Dot(of_b[v], of_a, sums[r][v]);
          });
        }
      }
      at.word = Opaque(at.word + kUnits * Quads::kWords * kWordBytes);
      at.quad = Opaque(at.quad + kUnits * Quads::kQuads);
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

  // `at` is the block's place in a plane of the table, in bytes.
  static JG_INLINE void AddBlock(const BlockTile& tile, const RowBlock* of_a,
                                 const std::byte* const (&table)[kVectors], int64_t at, Sums& sums,
                                 F* results) {
    const int64_t stride = tile.a_blocks.stride;
    const auto parameter = [&](Plane plane, int v) JG_LAMBDA {
      return V::Load(table[v] + plane * tile.plane * 4 + at);
    };
    F scales[kVectors];
    WithDType(kReadsStoredScales ? tile.table.dtype : DType::kF32, [&]<DType kType>() JG_LAMBDA {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = V::template Load<kType>(table[v] + at);
    });
    JG_UNROLL
    for (int v = 0; kReadsStoredScales && v < kVectors; v += kPanel / V::kLanes) {
      Prefetch<kToL2>(table[v], at + tile.table_ahead);
    }
    if (__builtin_expect(!kIsPlain && tile.has_zero_points, false)) {
      ForEachSum([&](int r, int v) JG_LAMBDA {
        const U excess = V::Bits(parameter(kZeroPoints, v)) * of_a[r * stride].sum;
        sums[r][v] = V::Floats(V::Bits(sums[r][v]) - excess);
      });
    }
    ForEachSum([&](int r, int v) JG_LAMBDA {
      sums[r][v] = __builtin_convertvector(typename V::S(sums[r][v]), F) * scales[v];
    });
    if (__builtin_expect(!kIsPlain && tile.has_offsets, false)) {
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

JG_INLINE bool AreWholeRuns(int64_t block, int64_t steps) {
  return block % kRunSteps == 0 && steps % block == 0;
}

using BlockFunction = void (*)(const BlockTile&);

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
                 .table = {nullptr, DType::kF32},
                 .table_panel_stride = args.panel_stride,
                 .plane = CeilDiv(args.steps, format.block) * kPanel,
                 .has_zero_points = format.has_zero_point,
                 .has_offsets = format.has_offset,
                 .c = nullptr,
                 .c_stride = args.c_stride,
                 .accumulate = args.accumulate};
  BlockFunction run = nullptr;
  const auto choose = [&]<int kRows, bool kIsPlain = false>() {
    run = BitsOf(format.element) == 4
              ? &BlockKernel<V, DecodedQuads<V>, kSumsHalves<V, 4>, kRows, kIsPlain>::Run
              : &BlockKernel<V, DecodedQuads<V>, false, kRows, kIsPlain>::Run;
  };
  // Only the last strip is lower, which is not worth kernels of its own.
  if (args.rows == kBlockTileRows<V> && !format.has_zero_point && !format.has_offset &&
      AreWholeRuns(format.block, args.steps)) {
    choose.template operator()<kBlockTileRows<V>, true>();
  } else {
    WithCount<kBlockTileRows<V>>(args.rows, choose);
  }
  for (int64_t col = 0; col < args.cols;
       col += int64_t{BlockTileVectors<V>(args.rows)} * V::kLanes) {
    const float* panel = args.b + col / kPanel * args.panel_stride;
    tile.cols = args.cols - col;
    tile.b = reinterpret_cast<const std::byte*>(panel);
    tile.table.data = reinterpret_cast<const std::byte*>(panel + PlaceOfTable(args.steps));
    tile.c = args.c + col;
    run(tile);
  }
}

JG_INLINE bool IsPlain(const Encoded& b, int64_t depth) {
  return b.packed_params && b.scale.data != nullptr && IsFloat(b.scale.dtype) &&
         b.zero_point.data == nullptr && b.offset.data == nullptr &&
         b.outer_scale.data == nullptr && b.dtype != DType::kS6 && AreWholeRuns(b.block, depth);
}

// The kernel for packed words of this dtype and so many rows.
template <typename V>
BlockFunction ChoosePackedKernel(DType dtype, int64_t rows, bool is_plain) {
  BlockFunction run = nullptr;
  WithElementBits(dtype, [&]<int kBits>() {
    WithCount<kMaxBlockPass<V>>(rows, [&]<int kRows>() {
      using Quads = PackedQuads<V, kBits>;
      run = is_plain ? &BlockKernel<V, Quads, kSumsHalves<V, kBits>, kRows, kBits != 6>::Run
                     : &BlockKernel<V, Quads, kSumsHalves<V, kBits>, kRows, false>::Run;
    });
  });
  return run;
}

// Few rows go through a packed b in pieces, each of a few panels and a few blocks. All rows pass
// over a piece while it is in the cache, and meanwhile they fetch the next one.
template <typename V>
void MultiplyPackedBlocks(const PackedRowsArgs& args) {
  constexpr int64_t kPieceBlocks = 32;
  constexpr int64_t kWidth = int64_t{BlockTileVectors<V>(1)} * V::kLanes;
  alignas(kCacheLine) float table[kPlanes * kPieceBlocks * kWidth];
  const Encoded& b = args.b;
  const int64_t passes = CeilDiv(args.rows, kMaxBlockPass<V>);
  const int64_t pass_rows = CeilDiv(args.rows, passes);
  const int64_t last_rows = (args.rows - 1) % pass_rows + 1;
  // One pass is bound by memory, and should fetch little beyond its last piece.
  const int64_t piece_steps = passes == 1 ? 512 : 1024;
  const int64_t blocks = CeilDiv(args.depth, b.block);
  const int64_t pieces = CeilDiv(blocks, Min(CeilDiv(piece_steps, b.block), kPieceBlocks));
  const int64_t piece_blocks = CeilDiv(blocks, pieces);
  const int64_t first_block = b.first_step / b.block;
  const int64_t block_bytes = PackedWords(b.dtype, b.block) * kWordBytes;
  const int64_t quads = RoundUp(args.depth, StepsPerUnit(b.dtype)) / 4;
  const int64_t share = kWordBytes / passes;
  const bool is_plain = IsPlain(b, args.depth);
  const int64_t scale_size = is_plain ? SizeOf(b.scale.dtype) : 4;
  const BlockFunction run_pass = ChoosePackedKernel<V>(b.dtype, pass_rows, is_plain);
  const BlockFunction run_last = ChoosePackedKernel<V>(b.dtype, last_rows, is_plain);
  BlockTile tile{};
  tile.block_quads = b.block / 4;
  tile.a_stride = args.a_stride;
  tile.b_panel_bytes = b.col_stride * kWordBytes;
  tile.flip = ByteFormOf<V>(b.dtype).flip;
  tile.table.dtype = is_plain ? b.scale.dtype : DType::kF32;
  tile.has_zero_points = b.zero_point.data != nullptr;
  tile.has_offsets = b.offset.data != nullptr;
  tile.c_stride = args.c_stride;
  tile.drift = share - kWordBytes;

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
      const auto* parameters = reinterpret_cast<const std::byte*>(table);
      if (is_plain) {
        parameters =
            b.scale.data + (first * b.params_stride + (first_block + block) * kPanel) * scale_size;
      }
      for (int64_t col = first; !is_plain && col < end; col += V::kLanes) {
        DecodeParameters<V>(b, {first_block + block, count, col, next_blocks * kPanel}, args.cols,
                            table + PlaceInPanels(col - first, kPlanes * count));
      }
      const int64_t table_height = is_plain ? b.params_stride : kPlanes * count;
      tile.quads = Min(count * tile.block_quads, quads - block * tile.block_quads);
      tile.plane = count * kPanel;
      tile.table_panel_stride = table_height * kPanel;
      tile.table_ahead = next_blocks * kPanel * scale_size;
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
          tile.table.data = parameters + (col - first) * table_height * scale_size;
          tile.c = args.c + row * args.c_stride + col;
          (rows == pass_rows ? run_pass : run_last)(tile);
        }
        tile.ahead += count * block_bytes / kWordBytes * share;
      }
    }
  }
}

}  // namespace jax_gemm::cpu
