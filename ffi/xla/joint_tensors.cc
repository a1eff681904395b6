#include "xla/joint_tensors.h"

#include <algorithm>

#include "core/binder.h"

namespace jax_gemm {
namespace {

// In the place of an operand's number: the normalised rows, and the lack of an index.
constexpr int64_t kNormalizedRows = -1;
constexpr int64_t kNoIndex = -1;

// The operands, and then the results. A mask counts as bytes.
Buffer BufferAt(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets, size_t number) {
  const xla::ffi::AnyBuffer given =
      number < args.size() ? Unwrap(args.get<xla::ffi::AnyBuffer>(number))
                           : *Unwrap(rets.get<xla::ffi::AnyBuffer>(number - args.size()));
  Buffer buffer = ToBuffer(given);
  if (given.element_type() == xla::ffi::DataType::PRED) buffer.dtype = DType::kU8;
  return buffer;
}

}  // namespace

int64_t Elements(std::span<const int64_t> shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    Require(size >= 0 && !__builtin_mul_overflow(elements, size, &elements),
            "attribute reads: a size is negative, or the shape is too large");
  }
  return elements;
}

JointTensors::JointTensors(std::span<const int64_t> reads, xla::ffi::RemainingArgs args,
                           xla::ffi::RemainingRets rets)
    : reads_(reads.begin(), reads.end()),
      operands_(args.size()),
      placeholders_(reads.size() + rets.size()) {
  for (size_t i = 0; i < args.size() + rets.size(); ++i) {
    const Buffer buffer = BufferAt(args, rets, i);
    types_.push_back({buffer.dtype, Elements(buffer.shape)});
    shapes_.push_back(buffer.shape);
  }
}

std::span<const int64_t> JointTensors::Take(int64_t count) {
  Require(count >= 0 && static_cast<size_t>(count) <= reads_.size() - taken_,
          "attribute reads: it ends too early");
  taken_ += count;
  return std::span(reads_).subspan(taken_ - count, count);
}

size_t JointTensors::Operand(int64_t number) const {
  Require(number >= 0 && static_cast<size_t>(number) < operands_,
          "attribute reads: it names an operand that the call lacks");
  return number;
}

Buffer JointTensors::Add(const Place& place, std::span<const int64_t> shape) {
  places_.push_back(place);
  return {&placeholders_.at(places_.size() - 1), types_[place.buffer].dtype, shape};
}

Buffer JointTensors::NextRead() {
  const std::span<const int64_t> head = Take(3);
  const std::span<const int64_t> shape = Take(head[2]);
  const bool is_normalized = head[0] == kNormalizedRows && has_normalized_rows_;
  const size_t buffer = is_normalized ? types_.size() - 1 : Operand(head[0]);
  const auto [dtype, available] = types_[buffer];
  const int64_t elements = Elements(shape);
  if (head[1] == kNoIndex) {
    Require(elements == available, "attribute reads: a shape does not fit its operand");
    return Add({buffer, std::nullopt, 1, 0}, shape);
  }
  const size_t index = Operand(head[1]);
  Require(types_[index].dtype == DType::kS32 && shapes_[index].empty(),
          "the index into a stack must be an int32 scalar");
  Require(elements > 0 && available > 0 && available % elements == 0,
          "a stack must hold one or more whole slices");
  Require(dtype != DType::kOther, "a stack has a dtype that the kernels do not take");
  return Add({buffer, index, available / elements, elements * SizeOf(dtype)}, shape);
}

Buffer JointTensors::Result(size_t number) {
  return Add({operands_ + number, std::nullopt, 1, 0}, shapes_.at(operands_ + number));
}

std::vector<std::byte*> JointTensors::Locate(xla::ffi::RemainingArgs args,
                                             xla::ffi::RemainingRets rets) const {
  constexpr const char* kMismatch = "attribute key: another call with other buffers has it too";
  Require(args.size() == operands_ && args.size() + rets.size() == types_.size(), kMismatch);
  // Those of the tensors, and after them those of the buffers.
  std::vector<std::byte*> addresses(places_.size() + types_.size());
  const std::span<std::byte*> starts = std::span(addresses).last(types_.size());
  for (size_t i = 0; i < types_.size(); ++i) {
    const Buffer buffer = BufferAt(args, rets, i);
    Require(Type{buffer.dtype, Elements(buffer.shape)} == types_[i], kMismatch);
    const bool is_product = i >= operands_ && i + (has_normalized_rows_ ? 1 : 0) < types_.size();
    // A token has no bytes either, so it may share its address with anything.
    const bool is_empty = types_[i].elements == 0 || buffer.dtype == DType::kOther;
    starts[i] = is_empty ? nullptr : buffer.data;
    Require(
        !is_product || starts[i] == nullptr || std::ranges::count(starts.first(i), starts[i]) == 0,
        "a product of a joint call cannot take the memory of an operand");
  }
  for (size_t i = 0; i < places_.size(); ++i) {
    const Place& place = places_[i];
    addresses[i] = starts[place.buffer];
    if (!place.index) continue;
    const int32_t index = *reinterpret_cast<const int32_t*>(starts[*place.index]);
    addresses[i] += std::clamp<int64_t>(index, 0, place.slices - 1) * place.slice_bytes;
  }
  return addresses;
}

}  // namespace jax_gemm
