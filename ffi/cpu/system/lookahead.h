// Fetches the weights of the coming calls into the cache, between two calls.
//
// A model that decodes is bound by memory, and memory idles while XLA runs the small steps between
// our calls. Each step of such a model reads the same weights in the same order. So the calls note
// what they read, and a helper that waits for the next call fetches what followed the last time.
//
// That is only a guess, and the memory may have been freed since. So it is never read, but only
// prefetched, which cannot fault. Programs that run at once spoil the guess, and nothing else.
#pragma once

#include <cstdint>

namespace jax_gemm::cpu {

// Notes that a call is about to read this memory.
void NoteRead(const void* data, int64_t bytes);

class Lookahead {
 public:
  // Only one object at a time fetches, since one core can keep memory busy for so short a time.
  Lookahead() = default;
  ~Lookahead();
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  struct Range {
    uintptr_t address;
    int64_t bytes;
  };

  // The next few lines that the coming calls should read. It is empty if nothing is expected, or if
  // enough has been fetched.
  Range Next();

  // Fetches those lines, and returns whether there were any. Some processors drop a prefetch while
  // too many are under way, so the caller should do something else, if briefly, between two calls.
  bool FetchSome();

 private:
  bool is_the_fetcher_ = false;
  // Reads are numbered in the order in which they are noted.
  int64_t noted_ = -1;  // How many had been, when this last looked.
  int64_t read_ = 0;    // The expected one that is being fetched.
  int64_t done_ = 0;    // The bytes of that one that have been.
  int64_t room_ = 0;    // The bytes that may still be fetched.
};

}  // namespace jax_gemm::cpu
