// A sample as a call with operands, and the answer that it must give.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "core/call.h"
#include "cuda/stages/sample_tensor.h"
#include "cuda/stages/samples.h"

namespace jax_gemm::cuda {

class SampleCall {
 public:
  explicit SampleCall(const Sample& sample);
  SampleCall(const SampleCall&) = delete;
  SampleCall& operator=(const SampleCall&) = delete;

  // Its buffers have no addresses. It refers to this object.
  Call Describe() const;

  // These are in the order of the call's buffers.
  const std::deque<SampleTensor>& operands() const { return operands_; }
  const std::deque<SampleTensor>& results() const { return results_; }

  bool IsSum(const SampleTensor& result) const { return &result == sum_; }

  // Gives the results their exact values. It may be called once.
  void Solve();

 private:
  // One entry, or two for the gate and up.
  using Parts = std::vector<const SampleTensor*>;

  void AddOperands();
  void MakeQuantizable(SampleTensor& a) const;
  void AddParameters();
  void AddBlocks(Encoding& encoding);
  void AddGroups();
  void AddResults();
  const SampleTensor* AddOperand(SampleTensor tensor, std::span<const double> choices);
  Parts AddParts(const SampleTensor& tensor, std::span<const double> choices);
  std::vector<int32_t> Grouped(Ragged when, std::vector<int32_t> axes) const;
  SampleAxis RaggedAxis() const;
  SampleIndex SizesOf(Indexed operand) const;
  SampleIndex PlaceIn(Indexed operand, SampleIndex at) const;

  SampleValue Weight(int part, const SampleIndex& at) const;
  SampleValue Product(int part, SampleIndex at, int64_t first_step, int64_t end_step) const;
  void SolveElement(const SampleIndex& at, int64_t first_step, int64_t end_step);

  const Sample& sample_;
  SampleIndex sizes_;
  Attributes attributes_;
  std::deque<SampleTensor> operands_;
  std::deque<SampleTensor> results_;

  // These point into the two lists above. Those of absent tensors are null or empty.
  const SampleTensor* a_ = nullptr;
  const SampleTensor* residual_ = nullptr;
  const SampleTensor* z_ = nullptr;
  const SampleTensor* a_scale_ = nullptr;
  const SampleTensor* group_sizes_ = nullptr;
  const SampleTensor* index_ = nullptr;
  Parts b_;
  Parts bias_;
  Parts b_scale_;
  Parts b_zero_point_;
  Parts b_offset_;
  Parts b_outer_scale_;
  Parts b_outer_offset_;
  SampleTensor* out_ = nullptr;
  SampleTensor* aux_ = nullptr;
  SampleTensor* sum_ = nullptr;
};

}  // namespace jax_gemm::cuda
