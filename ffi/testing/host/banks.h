// Counts the conflicts between the banks of shared memory in plain loads and stores, and cp.async.
//
// There are 32 banks of 4-byte words. A warp's instruction moves up to 16 bytes a lane, and is
// served in phases of 128 bytes: all lanes at once, in halves or in quarters. A phase takes as many
// passes as its busiest bank has different words. Each pass after the first is a conflict.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <source_location>
#include <span>
#include <string>
#include <vector>

namespace jax_gemm::testing {

struct SharedAccess {
  std::source_location site;
  uintptr_t address;
  size_t bytes;
};

using SharedLog = std::vector<SharedAccess>;

struct BankCount {
  int64_t phases = 0;
  int64_t conflicts = 0;
};

// By file and line.
using BankCounts = std::map<std::string, BankCount>;

// That of the running thread, or null if its grid counts nothing.
inline thread_local SharedLog* shared_log = nullptr;

// An object moves in the widest equal pieces that divide it.
void LogShared(const void* address, size_t bytes, std::source_location site);

// Takes what a warp's lanes have logged since they last met. The n-th accesses that they made from
// one site form an instruction, so a lane may leave a loop early, but not skip a turn.
void CountConflicts(std::span<SharedLog> lanes, BankCounts& counts);

}  // namespace jax_gemm::testing

namespace jax_gemm::cuda {

template <typename T>
T& InShared(T& value, std::source_location site = std::source_location::current()) {
  if (testing::shared_log != nullptr) testing::LogShared(&value, sizeof(T), site);
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): T& takes no temporary.
}

}  // namespace jax_gemm::cuda
