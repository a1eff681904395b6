// Where the tensors of a joint call lie among XLA's buffers.
//
// A call is decoded once, and then runs many times on other buffers. So what is decoded has no real
// addresses. Each tensor gets a placeholder, which `Locate` later exchanges for its address.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/call.h"
#include "xla/decode.h"

namespace jax_gemm {

// Throws InvalidCall for a negative size, and if there are too many.
int64_t Elements(std::span<const int64_t> shape);

class JointTensors {
 public:
  // `reads` is the attribute of that name. Each tensor in it has the number of its operand, that of
  // its index, its rank and its sizes.
  JointTensors(std::span<const int64_t> reads, xla::ffi::RemainingArgs args,
               xla::ffi::RemainingRets rets);

  // These serve while the call is decoded. The shape of a result lasts only as long as that call.
  Buffer NextRead();
  Buffer Result(size_t number);
  void NoteNormalizedRows() { has_normalized_rows_ = true; }  // They are the last result.
  bool has_more_reads() const { return taken_ < reads_.size(); }

  // The addresses for one run. It reads the indices into stacks, and throws InvalidCall if the
  // buffers are not like those that it was made from.
  std::vector<std::byte*> Locate(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets) const;

  // Which of those addresses a placeholder stands for.
  size_t NumberOf(const void* placeholder) const {
    return static_cast<const std::byte*>(placeholder) - placeholders_.data();
  }

 private:
  // XLA's buffers are numbered through the operands, and then through the results.
  struct Place {
    size_t buffer;
    std::optional<size_t> index;  // The buffer that says which slice it is.
    int64_t slices;
    int64_t slice_bytes;
  };
  struct Type {
    DType dtype;
    int64_t elements;

    bool operator==(const Type&) const = default;
  };

  std::span<const int64_t> Take(int64_t count);
  size_t Operand(int64_t number) const;
  Buffer Add(const Place& place, std::span<const int64_t> shape);

  std::vector<int64_t> reads_;
  size_t taken_ = 0;
  size_t operands_;
  std::vector<Type> types_;
  std::vector<std::span<const int64_t>> shapes_;
  bool has_normalized_rows_ = false;
  std::vector<Place> places_;
  std::vector<std::byte> placeholders_;
};

}  // namespace jax_gemm
