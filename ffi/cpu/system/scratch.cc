#include "cpu/system/scratch.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <new>

namespace jax_gemm::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

// Under AddressSanitizer every request gets a fresh buffer of its exact size, full of NaN.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kPoison = true;
#else
constexpr bool kPoison = false;
#endif

std::atomic<int64_t> floats_held = 0;

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { Release(); }

  float* Reserve(int64_t floats) {
    if (floats <= size_ && !kPoison) return data_;
    Release();
    data_ = static_cast<float*>(::operator new(floats * sizeof(float), kAlignment));
    size_ = floats;
    floats_held += floats;
    if (kPoison) std::fill_n(data_, floats, std::numeric_limits<float>::quiet_NaN());
    return data_;
  }

 private:
  void Release() {
    ::operator delete(data_, kAlignment);
    floats_held -= size_;
    data_ = nullptr;
    size_ = 0;
  }

  float* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace

float* ThreadScratch(int64_t floats) {
  thread_local Scratch scratch;
  return scratch.Reserve(floats);
}

int64_t ScratchBytesHeld() { return floats_held * int64_t{sizeof(float)}; }

}  // namespace jax_gemm::cpu
