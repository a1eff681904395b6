#include "cpu/system/machine.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/portability.h"

namespace jax_gemm::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // Flush to zero, and denormals are zero.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;
uint64_t FloatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t /*mode*/) {}
#endif

int64_t DetectL2CacheBytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return int64_t{512} << 10;
}

}  // namespace

int64_t L2CacheBytes() {
  static const int64_t bytes = DetectL2CacheBytes();
  return bytes;
}

void PreferHugePages([[maybe_unused]] std::byte* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto skip = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  madvise(data + skip, RoundDown(bytes - skip, kHugePage), MADV_HUGEPAGE);  // It may be refused.
#endif
}

FlushSubnormals::FlushSubnormals() : saved_(FloatMode()) {
  if ((saved_ & kFlushBits) != kFlushBits) SetFloatMode(saved_ | kFlushBits);
}

FlushSubnormals::~FlushSubnormals() {
  if ((saved_ & kFlushBits) != kFlushBits) SetFloatMode(saved_);
}

int CurrentCore() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

void Relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace jax_gemm::cpu
