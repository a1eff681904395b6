// Arrays against a page that faults. That catches masked and vector accesses, which ASan misses.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

namespace jax_gemm::testing {

// Whether new arrays start at a guard page, or else end at one, which also misaligns them.
inline bool guards_the_start = false;

template <typename T>
struct GuardedAllocator {
  using value_type = T;

  T* allocate(size_t count) {  // NOLINT(readability-identifier-naming)
    const size_t inner = Inner(count);
    void* mapped = mmap(nullptr, inner + 2 * Page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    std::byte* first = static_cast<std::byte*>(mapped) + Page();
    if (mprotect(first, inner, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
    return reinterpret_cast<T*>(guards_the_start ? first : first + inner - count * sizeof(T));
  }

  void deallocate(T* array, size_t count) {  // NOLINT(readability-identifier-naming)
    const size_t before = reinterpret_cast<uintptr_t>(array) % Page() + Page();
    munmap(reinterpret_cast<std::byte*>(array) - before, Inner(count) + 2 * Page());
  }

  bool operator==(const GuardedAllocator&) const = default;

 private:
  static size_t Page() { return sysconf(_SC_PAGESIZE); }
  static size_t Inner(size_t count) { return (count * sizeof(T) + Page() - 1) / Page() * Page(); }
};

template <typename T>
using Guarded = std::vector<T, GuardedAllocator<T>>;

}  // namespace jax_gemm::testing
