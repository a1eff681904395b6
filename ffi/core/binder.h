// Hands a call's buffers to their slots in order, and learns each label's size and strides.
#pragma once

#include <initializer_list>
#include <span>

#include "core/call.h"
#include "core/validate.h"

namespace jax_gemm {

inline void Require(bool condition, const char* message) {
  if (!condition) throw InvalidCall(message);
}

// Every method throws InvalidCall, with the shapes, if a buffer does not fit.
class Binder {
 public:
  using DTypes = std::initializer_list<DType>;

  // If the call has an index, `ragged` is the label along which its operand has a size of its own.
  Binder(ValidCall& call, int32_t ragged) : call_(call), ragged_(ragged) {}

  // Removes the first `count` buffers, to bind them later.
  static std::span<const Buffer> Take(const char* name, std::span<const Buffer>& buffers,
                                      size_t count);

  void Bind(const char* name, Slot slot, Labels labels, std::span<const Buffer>& buffers,
            std::span<Tensor> parts, DTypes dtypes);

  // Like Bind for one part, which lies inside the buffer.
  void BindView(const char* name, Slot slot, Labels labels, const View& view, const Buffer& buffer,
                Tensor& tensor, DTypes dtypes);

  static Tensor Scalar(const char* name, std::span<const Buffer>& buffers, DType dtype);

  // For a packed b. The last two labels are N and K, whose sizes must be known.
  void BindWords(Labels labels, std::span<const Buffer> buffers, std::span<Tensor> parts,
                 DType element);

  // For the parameters of a packed b, which have its last two labels. `block` is in steps of K, or
  // 0 for equal blocks.
  void BindPackedBlocks(const char* name, Labels labels, std::span<const Buffer>& buffers,
                        std::span<Tensor> parts, DTypes dtypes, int64_t block);

  // For their outer parameters, which differ from them only in the number of blocks.
  void BindOuterBlocks(const char* name, Labels labels, std::span<const Buffer>& buffers,
                       std::span<Tensor> parts, DTypes dtypes, int64_t outer_block);

  // Like Bind, but along `k` these may have one entry for each of several equal blocks.
  void BindBlocks(const char* name, Slot slot, Labels labels, int32_t k,
                  std::span<const Buffer>& buffers, std::span<Tensor> parts, DType dtype);

  // Takes the sizes, and the start and the index if the call has them.
  void BindGroups(Labels labels, bool has_start, std::span<const Buffer>& buffers);

 private:
  void BindAxes(const char* name, Slot slot, Labels labels, std::span<const int64_t> shape);
  void BindPanels(const char* name, Slot slot, Labels labels, std::span<const Buffer> buffers,
                  std::span<Tensor> parts, DTypes dtypes, int64_t words);
  int64_t KnownSize(int32_t label) const;

  ValidCall& call_;
  int32_t ragged_;
  LabelSet sized_ = 0;
  int32_t blocked_ = -1;  // The label that BindBlocks is binding.
  double volume_ = 1;
};

}  // namespace jax_gemm
