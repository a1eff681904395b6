#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "cuda/device/element.h"
#include "testing/host/fragments.h"
#include "testing/host/sm90.h"

namespace jax_gemm {
namespace {

using cuda::TensorMapShape;
using cuda::hopper::Box;
using cuda::hopper::kElementBytes;
using testing::Fault;
using testing::kLanes;
using testing::Swizzled;

struct BarrierState {
  int32_t bytes;
  uint8_t arrivals;
  uint8_t missing;
  uint16_t phase;
};

void Update(uint64_t& barrier, int arrivals, int bytes) {
  auto state = std::bit_cast<BarrierState>(barrier);
  if (state.missing < arrivals) Fault("a barrier has too many arrivals");
  state.missing -= arrivals;
  state.bytes += bytes;
  if (state.missing == 0 && state.bytes == 0) {
    state.missing = state.arrivals;
    state.phase ^= 1;
  }
  barrier = std::bit_cast<uint64_t>(state);
}

TensorMapShape ShapeOf(const CUtensorMap& map) {
  TensorMapShape shape;
  std::memcpy(&shape, &map, sizeof shape);
  return shape;
}

size_t BoxBytes(const TensorMapShape& shape) {
  return size_t{shape.box[0]} * shape.box[1] * kElementBytes;
}

// Calls visit(offset in shared memory, address) for each element of the box that is in bounds.
template <typename Visit>
void ForEachInBox(const TensorMapShape& shape, const Box& box, const Visit& visit) {
  const size_t line_bytes = size_t{shape.box[0]} * kElementBytes;
  for (uint32_t line = 0; line < shape.box[1]; ++line) {
    const uint64_t at[] = {static_cast<uint64_t>(box.at[1]) + line,
                           static_cast<uint64_t>(box.at[2]), static_cast<uint64_t>(box.at[3])};
    uintptr_t start = shape.address;
    bool inside = true;
    for (int axis = 0; axis < 3; ++axis) {
      start += at[axis] * shape.strides[axis];
      inside = inside && at[axis] < shape.sizes[axis + 1];
    }
    for (uint64_t i = 0; inside && i < shape.box[0] && box.at[0] + i < shape.sizes[0]; ++i) {
      visit(Swizzled(line * line_bytes + i * kElementBytes, line_bytes),
            std::bit_cast<std::byte*>(start + (box.at[0] + i) * kElementBytes));
    }
  }
}

void CheckPlace(const TensorMapShape& shape, const Box& box, const std::byte* shared) {
  if (shape.box[0] == 0) return Fault("a tensor map was never encoded");
  if (cuda::SharedAddress(shared) % (shape.box[0] * kElementBytes * 8) != 0) {
    Fault("a box does not start where its swizzle does");
  }
  if (box.at[0] % 8 != 0) Fault("a box does not start on 16 bytes");
}

void StartLoad(const TensorMapShape& shape, const Box& box, std::byte* to, uint64_t* barrier) {
  // A load touches the start of its map, which AddressSanitizer then checks.
  cuda::hopper::Prefetch(std::bit_cast<const std::byte*>(shape.address));
  std::memset(to, 0xFF, BoxBytes(shape));
  testing::StartInBackground([=] {
    std::memset(to, 0, BoxBytes(shape));
    ForEachInBox(shape, box, [to](size_t offset, const std::byte* from) {
      std::memcpy(to + offset, from, kElementBytes);
    });
    Update(*barrier, 0, -static_cast<int>(BoxBytes(shape)));
  });
}

// NVIDIA's conversion is slow, so each byte goes through it once.
template <typename Fp8>
float FromFp8(std::byte byte) {
  static const auto values = [] {
    std::array<float, 256> table{};
    for (size_t i = 0; i < table.size(); ++i) {
      table[i] = static_cast<float>(std::bit_cast<Fp8>(static_cast<uint8_t>(i)));
    }
    return table;
  }();
  return values[std::to_integer<size_t>(byte)];
}

// An instruction is 32 bytes deep.
constexpr int kDepthBytes = 32;

// The steps of K for one row of a or column of b, where a descriptor with the 128-byte swizzle has
// them.
void ReadFactor(const testing::Product& product, int operand, size_t x, float (&to)[kDepthBytes]) {
  const uint64_t descriptor = product.descriptors[operand];
  const DType dtype = product.dtypes[operand];
  const auto field = [descriptor](int bit) { return (descriptor >> bit & 0x3FFF) * 16; };
  if (descriptor >> 46 != 1 << 16) Fault("a descriptor has another swizzle, or a base offset");
  for (size_t k = 0; k < kDepthBytes / kElementBytes; ++k) {
    const size_t offset =
        testing::PlaceInFactor(product.along_k[operand], x, k, field(16), field(32));
    std::byte* word = testing::DynamicShared() + Swizzled(field(0) + offset, 128);
    if (!IsFp8(dtype)) {
      to[k] = cuda::Read({word, dtype, true}, 0);
      continue;
    }
    const auto decode = dtype == DType::kE4M3 ? FromFp8<__nv_fp8_e4m3> : FromFp8<__nv_fp8_e5m2>;
    to[2 * k] = decode(word[0]);
    to[2 * k + 1] = decode(word[1]);
  }
}

// One lane computes for its whole warp, which reads each factor once.
void Multiply(const testing::Product& product, size_t first_row, float* const (&sums)[kLanes]) {
  const int64_t depth = kDepthBytes / SizeOf(product.dtypes[0]);
  float a[16][kDepthBytes];
  float b[8][kDepthBytes];
  for (size_t row = 0; row < 16; ++row) ReadFactor(product, 0, first_row + row, a[row]);
  for (int col = 0; col < product.cols; col += 8) {
    for (int j = 0; j < 8; ++j) ReadFactor(product, 1, col + j, b[j]);
    for (int lane = 0; lane < int{kLanes}; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const testing::Place place = testing::PlaceInC(lane, i);
        float sum = 0;
        for (int k = 0; k < depth; ++k) sum += a[place.row][k] * b[place.col][k];
        float& total = sums[lane][col / 2 + i];
        total = product.adds ? total + sum : sum;
      }
    }
  }
}

}  // namespace

CUtensorMap testing::EncodeMap(const TensorMapShape& shape) {
  bool valid = shape.address % 16 == 0 && (shape.box[0] == 32 || shape.box[0] == 64) &&
               shape.box[1] <= 256 && shape.box[2] == 1 && shape.box[3] == 1;
  for (const uint64_t size : shape.sizes) valid = valid && size > 0 && size <= uint64_t{1} << 32;
  for (const uint64_t stride : shape.strides)
    valid = valid && stride % 16 == 0 && stride >> 40 == 0;
  if (!valid) throw std::logic_error("the driver would refuse this tensor map");
  CUtensorMap map{};
  std::memcpy(&map, &shape, sizeof shape);
  return map;
}

void testing::StartProduct(const Product& product) {
  struct Operands {
    const Product& product;
    float* sums[kLanes];
  } own{product, {}};
  RunInWarp(
      [](void* const(&lanes)[kLanes]) {
        for (unsigned lane = 0; lane < kLanes; ++lane) {
          static_cast<Operands*>(lanes[0])->sums[lane] =
              static_cast<Operands*>(lanes[lane])->product.sum;
        }
      },
      &own);
  if (!cuda::hopper::IsLeader()) return;
  Start(Queue::kProducts, [product, own, row = size_t{threadIdx.x} / kLanes % 4 * 16] {
    Multiply(product, row, own.sums);
  });
}

namespace cuda::hopper {

void SyncWarp() {
  testing::RunInWarp([](void* const(&)[kLanes]) {}, nullptr);
}

float Exchange(float value, int lane_mask) {
  struct Operands {
    float sent;
    int mask;
    float received;
  } own{value, lane_mask, 0};
  testing::RunInWarp(
      [](void* const(&lanes)[kLanes]) {
        for (unsigned lane = 0; lane < kLanes; ++lane) {
          auto& to = *static_cast<Operands*>(lanes[lane]);
          to.received = static_cast<Operands*>(lanes[lane ^ to.mask])->sent;
        }
      },
      &own);
  return own.received;
}

int Uniform(int value) {
  testing::RunInWarp(
      [](void* const(&lanes)[kLanes]) {
        for (void* lane : lanes) {
          if (*static_cast<int*>(lane) != *static_cast<int*>(lanes[0])) Fault("lanes disagree");
        }
      },
      &value);
  return value;
}

void InitBarrier(uint64_t& barrier, int arrivals) {
  const auto count = static_cast<uint8_t>(arrivals);
  barrier = std::bit_cast<uint64_t>(BarrierState{0, count, count, 0});
}

void ArriveAndExpect(uint64_t& barrier, int bytes) { Update(barrier, 1, bytes); }
void Arrive(uint64_t& barrier, int rank) { Update(*InBlock(&barrier, rank), 1, 0); }

void ArriveAfterCopies(uint64_t& barrier) {
  testing::MoveToBackground(testing::Queue::kCopies);
  testing::StartInBackground([&barrier] { Update(barrier, 1, 0); });
}

void Wait(uint64_t& barrier, int parity) {
  testing::WaitUntil([&] { return std::bit_cast<BarrierState>(barrier).phase != parity; });
}

void LoadBox(const CUtensorMap& map, const Box& box, std::byte* to, uint64_t& barrier) {
  CheckPlace(ShapeOf(map), box, to);
  StartLoad(ShapeOf(map), box, to, &barrier);
}

void BroadcastBox(const CUtensorMap& map, const Box& box, std::byte* to, uint64_t& barrier) {
  CheckPlace(ShapeOf(map), box, to);
  for (int rank = 0; rank < kCluster; ++rank) {
    StartLoad(ShapeOf(map), box, InBlock(to, rank), InBlock(&barrier, rank));
  }
}

void StoreBox(const CUtensorMap& map, const Box& box, const std::byte* from) {
  CheckPlace(ShapeOf(map), box, from);
  if (std::ranges::min(box.at) < 0) Fault("a store has a negative coordinate");
  testing::Start(testing::Queue::kStores, [shape = ShapeOf(map), box, from] {
    ForEachInBox(shape, box, [from](size_t offset, std::byte* to) {
      std::memcpy(to, from + offset, kElementBytes);
    });
  });
  testing::Commit(testing::Queue::kStores);
}

}  // namespace cuda::hopper
}  // namespace jax_gemm
