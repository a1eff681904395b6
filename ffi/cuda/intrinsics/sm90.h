// The sm_90a instructions of the wgmma kernel, one wrapper each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/hopper/params.h"
#include "cuda/intrinsics/sm80.h"

namespace jax_gemm::cuda::hopper {

// Warps and clusters.

JG_DEVICE void SyncWarp() { __syncwarp(); }
JG_DEVICE float Exchange(float value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}

// Tells the compiler that all lanes hold the same value.
JG_DEVICE int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

// True in one lane, which is always the same.
JG_DEVICE bool IsLeader() {
  uint32_t leads = 0;
  JG_PTX("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(leads));
  return leads != 0;
}

JG_DEVICE void SyncCluster() {
  JG_PTX("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

template <int kCount>
JG_DEVICE void GiveUpRegisters() {
  JG_PTX("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
JG_DEVICE void TakeRegisters() {
  JG_PTX("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

JG_DEVICE int32_t Draw(int32_t* counter) { return atomicAdd(counter, 1); }

JG_DEVICE void Prefetch(const std::byte* address) {
  JG_PTX("prefetch.global.L1 [%0];" ::"l"(address));
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
JG_DEVICE T* InBlock(T* own, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(own, rank));
}

// Barriers in shared memory. A phase ends when all arrivals and all expected bytes are in.

JG_DEVICE void InitBarrier(uint64_t& barrier, int arrivals) {
  JG_PTX("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
         "r"(arrivals) : "memory");
}

JG_DEVICE void ArriveAndExpect(uint64_t& barrier, int bytes) {
  JG_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(&barrier)),
         "r"(bytes) : "memory");
}

// Arrives once all that this thread has started with CopyAsync has landed.
JG_DEVICE void ArriveAfterCopies(uint64_t& barrier) {
  JG_PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
      SharedAddress(&barrier)) : "memory");
}

#define JG_ARRIVE(order)                                                              \
  JG_PTX("{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive" order \
         ".shared::cluster.b64 _, [to]; }" ::"r"(SharedAddress(&barrier)),            \
         "r"(rank) : "memory")

#define JG_WAIT(order)                                                                    \
  JG_PTX("{ .reg .pred p; again: mbarrier.try_wait.parity" order                          \
         ".shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(SharedAddress(&barrier)), \
         "r"(parity) : "memory")

JG_DEVICE void Arrive(uint64_t& barrier, int rank) { JG_ARRIVE(""); }
JG_DEVICE void Wait(uint64_t& barrier, int parity) { JG_WAIT(""); }

// The same, for when plain stores have to cross from one block to the other.
JG_DEVICE void Publish(uint64_t& barrier, int rank) { JG_ARRIVE(".release.cluster"); }
JG_DEVICE void WaitForPublished(uint64_t& barrier, int parity) { JG_WAIT(".acquire.cluster"); }

// The copy engine.

#define JG_BOX "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3])
#define JG_LOAD_BOX "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"

JG_DEVICE void LoadBox(const CUtensorMap& map, const Box& box, std::byte* to, uint64_t& barrier) {
  JG_PTX(JG_LOAD_BOX " [%5], [%0, {%1, %2, %3, %4}], [%6];" ::JG_BOX, "r"(SharedAddress(to)),
         "r"(SharedAddress(&barrier)) : "memory");
}

// To the same place and barrier in each block of the cluster.
JG_DEVICE void BroadcastBox(const CUtensorMap& map, const Box& box, std::byte* to,
                            uint64_t& barrier) {
  constexpr uint16_t kBlocks = (1 << kCluster) - 1;
  JG_PTX(JG_LOAD_BOX ".multicast::cluster [%5], [%0, {%1, %2, %3, %4}], [%6], %7;" ::JG_BOX,
         "r"(SharedAddress(to)), "r"(SharedAddress(&barrier)), "h"(kBlocks) : "memory");
}

JG_DEVICE void StoreBox(const CUtensorMap& map, const Box& box, const std::byte* from) {
  JG_PTX(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::JG_BOX,
      "r"(SharedAddress(from)) : "memory");
}

// Until all but the last kPending stores of this thread have read their source.
template <int kPending>
JG_DEVICE void WaitForStores() {
  JG_PTX("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders this thread's accesses to shared memory before the copy engine's next ones.
JG_DEVICE void FenceForCopies() { JG_PTX("fence.proxy.async.shared::cta;" :: : "memory"); }

// The inverse of LoadMatrices<false>.
JG_DEVICE void StoreMatrices(uint32_t (&from)[4], std::byte* row) {
  JG_PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(from[0]),
         "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(SharedAddress(row)) : "memory");
}

// The tensor cores.

JG_DEVICE void BeginProducts() { JG_PTX("wgmma.fence.sync.aligned;" :: : "memory"); }
JG_DEVICE void CommitProducts() { JG_PTX("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
JG_DEVICE void WaitForProducts() {
  JG_PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of this register across the instructions around it.
JG_DEVICE void Pin(float& value) { JG_PTX("" : "+f"(value)::"memory"); }

// clang-format off
#define JG_SUMS4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define JG_SUMS16(i) JG_SUMS4(i), JG_SUMS4(i + 4), JG_SUMS4(i + 8), JG_SUMS4(i + 12)
#define JG_SUMS64(i) JG_SUMS16(i), JG_SUMS16(i + 16), JG_SUMS16(i + 32), JG_SUMS16(i + 48)
#define JG_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, " \
                  "%" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define JG_SIXTY JG_TEN() JG_TEN(1) JG_TEN(2) JG_TEN(3) JG_TEN(4) JG_TEN(5)
#define JG_FACTORS "l"(a), "l"(b), "n"(int{!kAAlongK}), "n"(int{!kBAlongK})
#define JG_WGMMA(type)                                                                \
  if constexpr (kCols == 128) {                                                       \
    JG_PTX("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" JG_SIXTY \
           "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %67;"                        \
           : JG_SUMS64(0) : JG_FACTORS);                                              \
  } else {                                                                            \
    JG_PTX("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" JG_SIXTY \
           JG_TEN(6) JG_TEN(7) JG_TEN(8) JG_TEN(9) JG_TEN(10) JG_TEN(11)              \
           "%120, %121, %122, %123, %124, %125, %126, %127},"                         \
           "%128, %129, 1, 1, 1, %130, %131;"                                         \
           : JG_SUMS64(0), JG_SUMS64(64) : JG_FACTORS);                               \
  }
#define JG_FP8_WGMMA(types)                                                \
  JG_PTX("wgmma.mma_async.sync.aligned.m64n128k32.f32." types " {" JG_SIXTY \
         "%60, %61, %62, %63}, %64, %65, %66, 1, 1;"                       \
         : JG_SUMS64(0) : "l"(a), "l"(b), "n"(int{kAdds}))
// clang-format on

// A warp group starts to add the product of 64 rows and kCols columns, 16 deep, from two
// descriptors.
template <DType kType, int kCols, bool kAAlongK, bool kBAlongK>
JG_DEVICE void StartProduct(float (&sum)[kCols / 2], uint64_t a, uint64_t b) {
  if constexpr (kType == DType::kBF16) {
    JG_WGMMA("bf16")
  } else {
    JG_WGMMA("f16")
  }
}

// The same for 128 columns of fp8, 32 deep, with both operands along K. Unless it adds, it
// overwrites the sums.
template <DType kAType, DType kBType, bool kAdds>
JG_DEVICE void StartFp8Product(float (&sum)[kNarrowCols / 2], uint64_t a, uint64_t b) {
  static_assert(kAType == DType::kE4M3 || kBType == DType::kE4M3);
  if constexpr (kAType == DType::kE5M2) {
    JG_FP8_WGMMA("e5m2.e4m3");
  } else if constexpr (kBType == DType::kE5M2) {
    JG_FP8_WGMMA("e4m3.e5m2");
  } else {
    JG_FP8_WGMMA("e4m3.e4m3");
  }
}

}  // namespace jax_gemm::cuda::hopper
