#include "cpu/system/lookahead.h"

#include <atomic>

#include "core/portability.h"
#include "cpu/arguments.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kRemembered = 4096;  // A model of 100 layers has about 1,600 reads in a step.
constexpr int kPlaceBits = 14;
constexpr int64_t kMaxAhead = int64_t{2} << 20;  // What a shared cache can be trusted to keep.
constexpr int64_t kPieceBytes = 2048;

constexpr auto kRelaxed = std::memory_order_relaxed;

struct Read {
  std::atomic<uintptr_t> address;
  std::atomic<int64_t> bytes;
};

Read reads[kRemembered];
// By a hash of the address, the number of its last read, plus one.
std::atomic<int64_t> last_reads[1 << kPlaceBits];
std::atomic<int64_t> noted;
std::atomic<int64_t> period;  // So many reads apart, the reads repeat. It is 0 if none has.
std::atomic<bool> has_fetcher;

Read& ReadAt(int64_t number) { return reads[number % kRemembered]; }

}  // namespace

void NoteRead(const void* data, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const int64_t number = noted.load(kRelaxed);
  const auto repeats = [&](int64_t distance) {
    return distance > 0 && distance < kRemembered && distance <= number &&
           ReadAt(number - distance).address.load(kRelaxed) == address;
  };
  std::atomic<int64_t>& last = last_reads[address * 0x9E3779B97F4A7C15U >> (64 - kPlaceBits)];
  // An operand that XLA computes may move from step to step, so a new address keeps the period.
  if (!repeats(period.load(kRelaxed))) {
    if (const int64_t distance = number + 1 - last.load(kRelaxed); repeats(distance)) {
      period.store(distance, kRelaxed);
    }
  }
  last.store(number + 1, kRelaxed);
  ReadAt(number).address.store(address, kRelaxed);
  ReadAt(number).bytes.store(bytes, kRelaxed);
  noted.store(number + 1, kRelaxed);
}

Lookahead::~Lookahead() {
  if (is_the_fetcher_) has_fetcher = false;
}

Lookahead::Range Lookahead::Next() {
  if (!is_the_fetcher_) is_the_fetcher_ = !has_fetcher && !has_fetcher.exchange(true);
  const int64_t now = noted.load(kRelaxed);
  const int64_t back = period.load(kRelaxed);
  if (!is_the_fetcher_ || back == 0 || back > now) return {};
  if (now != noted_) {
    noted_ = now;
    if (read_ < now || read_ >= now + back) {
      read_ = now;
      done_ = 0;
    }
    room_ = kMaxAhead - done_;
    for (int64_t i = now; i < read_; ++i) room_ -= ReadAt(i - back).bytes.load(kRelaxed);
  }
  for (; room_ > 0 && read_ < now + back; ++read_, done_ = 0) {
    const Read& read = ReadAt(read_ - back);
    const int64_t size = read.bytes.load(kRelaxed);
    if (done_ >= size) continue;
    // A second worker starts in the middle, so the pieces come from the two halves in turn.
    const int64_t piece = done_ / kPieceBytes;
    const int64_t at = (piece / 2 + piece % 2 * CeilDiv(size, 2 * kPieceBytes)) * kPieceBytes;
    done_ += kPieceBytes;
    room_ -= kPieceBytes;
    return {read.address.load(kRelaxed) + at, Min(size - at, kPieceBytes)};
  }
  return {};
}

bool Lookahead::FetchSome() {
  const Range range = Next();
  for (int64_t at = 0; at < range.bytes; at += kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(range.address + at), 0, 2);
  }
  return range.bytes > 0;
}

}  // namespace jax_gemm::cpu
