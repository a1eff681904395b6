// Host models of the instructions in cuda/intrinsics/sm90.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/hopper/params.h"
#include "testing/host/sm80.h"

namespace jax_gemm::testing {

// Throws if the shape breaks one of the driver's rules.
CUtensorMap EncodeMap(const cuda::TensorMapShape& shape);

struct Product {
  float* sum;
  DType dtypes[2];
  int cols;
  uint64_t descriptors[2];
  bool along_k[2];
  bool adds = true;
};

void StartProduct(const Product& product);

}  // namespace jax_gemm::testing

namespace jax_gemm::cuda {

inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const std::byte*>(pointer) - testing::DynamicShared());
}

namespace hopper {

void SyncWarp();
float Exchange(float value, int lane_mask);
int Uniform(int value);  // Faults unless it is.
inline bool IsLeader() { return threadIdx.x % testing::kLanes == 0; }
inline void SyncCluster() { testing::ClusterBarrier(); }
inline int32_t Draw(int32_t* counter) { return (*counter)++; }

// Under AddressSanitizer, this checks the address.
inline void Prefetch(const std::byte* address) {
  [[maybe_unused]] const volatile std::byte read = *address;
}

template <typename T>
T* InBlock(T* own, int rank) {
  return reinterpret_cast<T*>(testing::DynamicSharedOf(rank) + SharedAddress(own));
}

void InitBarrier(uint64_t& barrier, int arrivals);
void ArriveAndExpect(uint64_t& barrier, int bytes);
void ArriveAfterCopies(uint64_t& barrier);
void Arrive(uint64_t& barrier, int rank);
void Wait(uint64_t& barrier, int parity);
inline void Publish(uint64_t& barrier, int rank) { Arrive(barrier, rank); }
inline void WaitForPublished(uint64_t& barrier, int parity) { Wait(barrier, parity); }

// The target is NaN from now until the box lands.
void LoadBox(const CUtensorMap& map, const Box& box, std::byte* to, uint64_t& barrier);
void BroadcastBox(const CUtensorMap& map, const Box& box, std::byte* to, uint64_t& barrier);
void StoreBox(const CUtensorMap& map, const Box& box, const std::byte* from);

template <int kPending>
void WaitForStores() {
  testing::Await(testing::Queue::kStores, kPending);
}

inline void StoreMatrices(uint32_t (&from)[4], std::byte* row) {
  testing::MatrixOperands operands{from, row};
  testing::RunInWarp(&testing::StoreMatrices, &operands);
}

template <DType kType, int kCols, bool kAAlongK, bool kBAlongK>
void StartProduct(float (&sum)[kCols / 2], uint64_t a, uint64_t b) {
  testing::StartProduct({sum, {kType, kType}, kCols, {a, b}, {kAAlongK, kBAlongK}});
}

template <DType kAType, DType kBType, bool kAdds>
void StartFp8Product(float (&sum)[kNarrowCols / 2], uint64_t a, uint64_t b) {
  testing::StartProduct({sum, {kAType, kBType}, kNarrowCols, {a, b}, {true, true}, kAdds});
}

inline void CommitProducts() { testing::Commit(testing::Queue::kProducts); }

template <int kPending>
void WaitForProducts() {
  testing::Await(testing::Queue::kProducts, kPending);
  SyncWarp();
}

// The host has no register file to share out, and never reorders.
template <int kCount>
void GiveUpRegisters() {}
template <int kCount>
void TakeRegisters() {}
inline void FenceForCopies() {}
inline void BeginProducts() {}
inline void Pin(float& /*value*/) {}

}  // namespace hopper
}  // namespace jax_gemm::cuda
