// A warp's part of the epilogue: 16 rows, straight from its registers, a piece at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/epilogue.h"
#include "cuda/device/element.h"
#include "cuda/hopper/pipeline.h"

namespace jax_gemm::cuda::hopper {

// A lane's value 4j + 2h + i of a piece lies in row lane / 4 + 8h and column 8j + 2(lane % 4) + i.
template <int kCols, int kPieceCols>
class Finisher {
 public:
  static constexpr int kValues = kPieceCols / 2;
  using Values = Run<float, kValues>;
  using Math = RunMath<kValues>;

  JG_DEVICE Finisher(const Params& params, Shared<kCols>& shared, Pipeline<kCols>& pipeline,
                     const Tile& tile, int warp, int& outbox_at)
      : params_(params),
        problem_(params.problem),
        pipeline_(pipeline),
        tile_(tile),
        outbox_(shared.outboxes[warp]),
        outbox_at_(outbox_at),
        warp_(warp),
        row_(tile.row + warp * kWarpRows),
        col_(tile.col) {}

  JG_DEVICE void Finish(float (&sum)[kCols / 2]) {
    constexpr bool kIsLarge = kPieceCols == kLargePiece;
    if (kIsLarge && !problem_.has_epilogue() && problem_.tensors.out[0].dtype != DType::kF32) {
      return OnlyStore(sum);
    }
    // This tells the compiler what a large piece never has.
    Epilogue epilogue = problem_.epilogue;
    epilogue.gated = epilogue.gated && !kIsLarge;
    epilogue.derivative = epilogue.derivative && !kIsLarge;
    epilogue.sum_of = kIsLarge ? SumOf::kNothing : epilogue.sum_of;
    const int pieces = kPieces / problem_.products();
    JG_NO_UNROLL
    for (int piece = 0; piece < pieces; ++piece, col_ += kPieceCols) {
      if (HasInputs(problem_)) pipeline_.WaitUntilFilled();
      if (row_ < tile_.row_end && col_ < problem_.n.size) {
        if (tile_.task == Task::kZero) {
          StoreZeros();
        } else {
          const Parts<Math> y =
              ApplyEpilogue<Math>(epilogue, problem_.tensors, *this, Piece(sum, piece));
          if (epilogue.sum_of == SumOf::kOutput) SumColumns(0, y.first);
          if (epilogue.sum_of == SumOf::kOutput && epilogue.gated) SumColumns(1, y.second);
        }
      }
      if (HasInputs(problem_)) {
        FenceForCopies();
        pipeline_.Leave();
      }
    }
  }

  // For ApplyEpilogue.
  JG_DEVICE Values Load(const Tensor& tensor, Slot slot) const {
    if (slot == kBias) return LoadBias(tensor);
    const int part = &tensor == &problem_.tensors.z[1] ? 1 : 0;
    constexpr int kGroupWarps = kBox / kWarpRows;
    const std::byte* rows = pipeline_.box(part * kWorkerGroups + warp_ / kGroupWarps) +
                            warp_ % kGroupWarps * kPieceBytes;
    uint32_t pairs[kValues / 8][4];
    JG_UNROLL
    for (int i = 0; i < kValues / 8; ++i) LoadMatrices<false>(pairs[i], rows + MatrixRow(i));
    return tensor.dtype == DType::kBF16 ? Widen<__nv_bfloat16>(pairs) : Widen<__half>(pairs);
  }

  JG_DEVICE void Store(const Tensor& tensor, const Values& values) const {
    tensor.dtype == DType::kF32 ? StoreFloats(tensor, values) : StoreNarrowed(tensor, values);
  }

 private:
  static constexpr int kPieces = kCols / kPieceCols;
  static constexpr bool kHasUp = kPieceCols == kSmallPiece;
  static constexpr int kLineBytes = kPieceCols * kElementBytes;
  static constexpr int kPieceBytes = kWarpRows * kLineBytes;

  // Without the branches of the general case. The sums of a tile of zeros are still zero.
  JG_DEVICE void OnlyStore(float (&sum)[kCols / 2]) {
    if (row_ >= tile_.row_end) return;
    JG_UNROLL
    for (int piece = 0; piece < kPieces; ++piece, col_ += kPieceCols) {
      StoreNarrowed(problem_.tensors.out[0], Piece(sum, piece).first);
    }
  }

  // Registers have no index at run time, so there is a branch for each piece.
  static JG_DEVICE Parts<Math> Piece(float (&sum)[kCols / 2], int piece) {
    Parts<Math> found{};
    JG_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (i != piece) continue;
      JG_UNROLL
      for (int j = 0; j < kValues; ++j) {
        found.first.at[j] = sum[i * kValues + j];
        if (kHasUp && i < kPieces / 2) found.second.at[j] = sum[kCols / 4 + i * kValues + j];
      }
      Pin(found.first.at[0]);
    }
    return found;
  }

  // The lane's address for the i-th 16 columns, in a box as the copy engine permutes it.
  static JG_DEVICE int MatrixRow(int i) {
    const int place = Lane() % kWarpRows * kLineBytes + (2 * i + Lane() / kWarpRows) * 16;
    return place ^ (place / 128 % (kLineBytes / 16) * 16);
  }

  template <typename T>
  static JG_DEVICE Values Widen(const uint32_t (&pairs)[kValues / 8][4]) {
    Run<T, kValues> narrow;
    std::memcpy(static_cast<void*>(&narrow), pairs, sizeof narrow);
    return Convert<float>(narrow);
  }

  template <typename T>
  static JG_DEVICE void Narrow(const Values& values, uint32_t (&pairs)[kValues / 8][4]) {
    JG_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const float2 wide{values.at[2 * i], values.at[2 * i + 1]};
      if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __float22half2_rn(wide);
        std::memcpy(&pairs[i / 4][i % 4], static_cast<const void*>(&pair), sizeof pair);
      } else {
        const __nv_bfloat162 pair = __float22bfloat162_rn(wide);
        std::memcpy(&pairs[i / 4][i % 4], static_cast<const void*>(&pair), sizeof pair);
      }
    }
  }

  JG_DEVICE int Col(int j) const { return col_ + 8 * j + Lane() % 4 * 2; }

  JG_DEVICE Values LoadBias(const Tensor& bias) const {
    if (bias.dtype == DType::kF32) return LoadBiasAs<float>(bias);
    return bias.dtype == DType::kBF16 ? LoadBiasAs<__nv_bfloat16>(bias) : LoadBiasAs<__half>(bias);
  }

  template <typename T>
  JG_DEVICE Values LoadBiasAs(const Tensor& bias) const {
    const T* row =
        reinterpret_cast<const T*>(bias.data) + tile_.matrix * params_.matrices.stride[kBias];
    Values values;
    JG_UNROLL
    for (int j = 0; j < kValues / 4; ++j) {
      const int col = Min(Col(j), static_cast<int>(problem_.n.size) - 2);
      const auto pair = Convert<float>(*reinterpret_cast<const Run<T, 2>*>(row + col));
      JG_UNROLL
      for (int i = 0; i < 4; ++i) values.at[4 * j + i] = pair.at[i % 2];
    }
    return values;
  }

  JG_DEVICE void StoreNarrowed(const Tensor& tensor, const Values& values) const {
    uint32_t pairs[kValues / 8][4];
    tensor.dtype == DType::kBF16 ? Narrow<__nv_bfloat16>(values, pairs)
                                 : Narrow<__half>(values, pairs);
    std::byte* rows = outbox_ + outbox_at_;
    outbox_at_ = outbox_at_ + kPieceBytes == kOutboxBytes ? 0 : outbox_at_ + kPieceBytes;
    if (IsLeader()) WaitForStores<kOutboxBytes / kPieceBytes - 1>();
    SyncWarp();
    JG_UNROLL
    for (int i = 0; i < kValues / 8; ++i) StoreMatrices(pairs[i], rows + MatrixRow(i));
    FenceForCopies();
    SyncWarp();
    if (IsLeader()) {
      StoreBox(
          params_.maps[MapIndex(problem_.tensors, tensor)],
          BoxAt(Cut::kBack, col_, row_, tile_.row_end, kWarpRows, tile_.MatrixIn(params_, kOut)),
          rows);
    }
  }

  // Four lanes fill a sector, so these need no detour through shared memory.
  JG_DEVICE void StoreFloats(const Tensor& tensor, const Values& values) const {
    JG_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int row = row_ + Lane() / 4 + 8 * h;
      float* to = reinterpret_cast<float*>(tensor.data) +
                  tile_.matrix * params_.matrices.stride[kOut] + row * problem_.m.stride[kOut];
      JG_UNROLL
      for (int j = 0; j < kValues / 4; ++j) {
        if (row >= tile_.row_end || Col(j) >= problem_.n.size) continue;
        const int first = 4 * j + 2 * h;
        *reinterpret_cast<Run<float, 2>*>(to + Col(j)) = {{values.at[first], values.at[first + 1]}};
      }
    }
  }

  JG_DEVICE void StoreZeros() const {
    const Tensors& t = problem_.tensors;
    JG_UNROLL
    for (int part = 0; part < 1 + kHasUp; ++part) {
      if (t.out[part].present) Store(t.out[part], {});
      if (t.aux[part].present) Store(t.aux[part], {});
    }
  }

  // Each exchange halves the columns that a lane holds, and doubles the rows in their sums.
  JG_DEVICE void SumColumns(int part, const Values& values) const {
    const int rows = tile_.row_end - row_ - Lane() / 4;
    float total[kValues / 2];
    JG_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const int first = i / 2 * 4 + i % 2;
      total[i] = (rows > 0 ? values.at[first] : 0) + (rows > 8 ? values.at[first + 2] : 0);
    }
    JG_UNROLL
    for (int round = 0; round < 3; ++round) {
      const int kept = kValues / 4 >> round;
      const int mask = 16 >> round;
      const bool upper = (Lane() & mask) != 0;
      JG_UNROLL
      for (int i = 0; i < kValues / 4; ++i) {
        if (i >= kept) continue;
        const float low = total[i];
        const float high = total[kept + i];
        total[i] = (upper ? high : low) + Exchange(upper ? low : high, mask);
      }
    }
    const int64_t slice = part * CeilDiv(problem_.m.size, kWarpRows) + row_ / kWarpRows;
    JG_UNROLL
    for (int i = 0; i < kValues / 16; ++i) {
      const int index = Lane() / 4 * (kValues / 16) + i;
      const int col = Col(index / 2) + index % 2;
      if (col < problem_.n.size) params_.partials[slice * problem_.n.size + col] = total[i];
    }
  }

  const Params& params_;
  const Problem& problem_;
  Pipeline<kCols>& pipeline_;
  const Tile& tile_;
  std::byte* outbox_;
  int& outbox_at_;
  int warp_;
  int row_;
  int col_;
};

}  // namespace jax_gemm::cuda::hopper
