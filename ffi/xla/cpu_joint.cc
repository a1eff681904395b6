#include "xla/cpu_joint.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "core/binder.h"
#include "xla/attributes.h"
#include "xla/source.h"

namespace jax_gemm {
namespace {

// In the place of an operand's number: the normalised rows, and the lack of an index.
constexpr int64_t kNormalizedRows = -1;
constexpr int64_t kNoIndex = -1;

int64_t Elements(std::span<const int64_t> shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    Require(size >= 0 && !__builtin_mul_overflow(elements, size, &elements),
            "attribute reads: a size is negative, or the shape is too large");
  }
  return elements;
}

// Hands out the tensors that the attribute `reads` lists. Each has the number of its operand, that
// of its index, its rank and its sizes.
class Reads {
 public:
  Reads(std::span<const int64_t> entries, xla::ffi::RemainingArgs args)
      : entries_(entries), args_(args) {}

  bool empty() const { return entries_.empty(); }
  void set_normalized_rows(const Buffer& rows) { rows_ = rows; }

  Buffer Next() {
    const std::span<const int64_t> head = Take(3);
    const std::span<const int64_t> shape = Take(head[2]);
    Buffer buffer = head[0] == kNormalizedRows && rows_ ? *rows_ : Operand(head[0]);
    const int64_t elements = Elements(shape);
    const int64_t available = Elements(buffer.shape);
    if (head[1] == kNoIndex) {
      Require(elements == available, "attribute reads: a shape does not fit its operand");
    } else {
      const Buffer index = Operand(head[1]);
      Require(index.dtype == DType::kS32 && index.shape.empty(),
              "the index into a stack must be an int32 scalar");
      Require(elements > 0 && available > 0 && available % elements == 0,
              "a stack must hold one or more whole slices");
      Require(buffer.dtype != DType::kOther, "a stack has a dtype that the kernels do not take");
      const int64_t slice = std::clamp<int64_t>(*reinterpret_cast<const int32_t*>(index.data), 0,
                                                available / elements - 1);
      buffer.data += slice * elements * SizeOf(buffer.dtype);
    }
    buffer.shape = shape;
    return buffer;
  }

 private:
  std::span<const int64_t> Take(int64_t count) {
    Require(count >= 0 && count <= std::ssize(entries_), "attribute reads: it ends too early");
    const std::span<const int64_t> taken = entries_.first(count);
    entries_ = entries_.subspan(count);
    return taken;
  }

  Buffer Operand(int64_t number) const {
    Require(number >= 0 && static_cast<size_t>(number) < args_.size(),
            "attribute reads: it names an operand that the call lacks");
    const xla::ffi::AnyBuffer given = Unwrap(args_.get<xla::ffi::AnyBuffer>(number));
    Buffer buffer = ToBuffer(given);
    if (given.element_type() == xla::ffi::DataType::PRED) buffer.dtype = DType::kU8;
    return buffer;
  }

  std::span<const int64_t> entries_;
  xla::ffi::RemainingArgs args_;
  std::optional<Buffer> rows_;
};

cpu::NormalizeArgs ReadNorm(XlaSource source, Reads& reads, const Buffer& result) {
  AttributeReader reader(source);
  const Buffer rows = reads.Next();
  Require(rows.shape.size() == 2 && Elements(rows.shape) == Elements(result.shape),
          "the rows to normalise must be a matrix with as many elements as the last result");
  Require(IsFloat(rows.dtype) && IsFloat(result.dtype),
          "the rows to normalise and their result must be float32, bfloat16 or float16");
  const auto weights = [&](std::string_view name) -> cpu::Parameter {
    if (!reader.Required<bool>(name)) return {};
    const Buffer buffer = reads.Next();
    Require(IsFloat(buffer.dtype) && Elements(buffer.shape) == rows.shape[1],
            "the scale and the bias of a normalisation must have a float for each column");
    return {buffer.data, buffer.dtype};
  };
  const cpu::NormalizeArgs norm{.rows = rows.shape[0],
                                .size = rows.shape[1],
                                .from = rows.data,
                                .from_dtype = rows.dtype,
                                .centers = reader.Required<bool>("centers"),
                                .epsilon = reader.Required<float>("epsilon"),
                                .scale = weights("scale"),
                                .bias = weights("bias"),
                                .to = result.data,
                                .to_dtype = result.dtype};
  reader.Finish();
  return norm;
}

cpu::Softmaxes ReadSoftmax(XlaSource source, Reads& reads, const Buffer& result) {
  AttributeReader reader(source);
  const Buffer rows = reads.Next();
  Require(!rows.shape.empty() && Elements(rows.shape) == Elements(result.shape) &&
              rows.dtype == DType::kF32 && result.dtype == DType::kF32,
          "the rows of a softmax and the last result must be float32 arrays of one size");
  const auto repeated = [&](std::string_view name, DType dtype) -> Buffer {
    if (!reader.Required<bool>(name)) return {};
    const Buffer buffer = reads.Next();
    const auto fits = [](int64_t own, int64_t whole) { return own == 1 || own == whole; };
    Require(buffer.dtype == dtype && std::ranges::equal(buffer.shape, rows.shape, fits) &&
                buffer.shape.back() == rows.shape.back(),
            "a softmax takes a bool mask and a float32 bias that broadcast to its rows");
    return buffer;
  };
  const Buffer mask = repeated("mask", DType::kU8);
  const Buffer bias = repeated("bias", DType::kF32);
  const cpu::SoftmaxArgs first{.size = rows.shape.back(),
                               .from = reinterpret_cast<const float*>(rows.data),
                               .factor = reader.Required<float>("factor"),
                               .bias = reinterpret_cast<const float*>(bias.data),
                               .mask = mask.data,
                               .fill = reader.Required<float>("fill"),
                               .inverts = reader.Required<bool>("inverts"),
                               .zeroes = reader.Required<bool>("zeroes") && mask.data != nullptr,
                               .to = reinterpret_cast<float*>(result.data)};
  reader.Finish();
  return {first, rows.shape, mask.shape, bias.shape};
}

}  // namespace

JointCall DecodeJointCall(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                          RawAttributes attributes) {
  const XlaSource all(attributes);
  AttributeReader reader(all.Under("joint."));
  const auto counts = reader.Required<std::span<const int64_t>>("counts");
  const auto norm = reader.Optional<XlaSource>("norm");
  const auto softmax = norm ? std::nullopt : reader.Optional<XlaSource>("softmax");
  Reads reads(reader.Required<std::span<const int64_t>>("reads"), args);
  reader.Finish();
  Require(!counts.empty() && rets.size() == counts.size() + (norm || softmax ? 1 : 0),
          "a joint call has a result for each of its products, and one for normalised rows");
  const auto result = [&](size_t i) { return ToBuffer(*Unwrap(rets.get<xla::ffi::AnyBuffer>(i))); };

  JointCall joint;
  if (norm || softmax) {
    const Buffer rows = result(counts.size());
    if (norm) joint.norm = ReadNorm(*norm, reads, rows);
    if (softmax) joint.softmax = ReadSoftmax(*softmax, reads, rows);
    reads.set_normalized_rows(rows);
  }
  size_t known = all.Under("joint.").size();
  joint.members.reserve(counts.size());
  Call call;
  call.operands.reserve(args.size());
  for (size_t i = 0; i < counts.size(); ++i) {
    const XlaSource own = all.Under(std::to_string(i) + ".");
    known += own.size();
    call.attributes = ReadAttributes(own);
    Require(!call.attributes.blas && !call.attributes.ragged_axis,
            "a product of a joint call is dense, and has no scalars or views");
    call.operands.clear();
    for (int64_t j = 0; j < counts[i]; ++j) call.operands.push_back(reads.Next());
    call.results.assign(1, result(i));
    joint.members.push_back(MakeProblem(call));
  }
  Require(known == all.size(), "the call has an unknown attribute");
  Require(reads.empty(), "attribute reads: it lists more tensors than the products take");
  return joint;
}

}  // namespace jax_gemm
