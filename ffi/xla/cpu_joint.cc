#include "xla/cpu_joint.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "core/binder.h"
#include "xla/attributes.h"
#include "xla/joint_tensors.h"
#include "xla/source.h"

namespace jax_gemm {
namespace {

// A thread forgets all that it has decoded once it has so many calls, each of some kilobytes.
constexpr size_t kMaxRemembered = 64;

cpu::NormalizeArgs ReadNorm(XlaSource source, JointTensors& tensors, const Buffer& result) {
  AttributeReader reader(source);
  const Buffer rows = tensors.NextRead();
  Require(rows.shape.size() == 2 && Elements(rows.shape) == Elements(result.shape),
          "the rows to normalise must be a matrix with as many elements as the last result");
  Require(IsFloat(rows.dtype) && IsFloat(result.dtype),
          "the rows to normalise and their result must be float32, bfloat16 or float16");
  const auto weights = [&](std::string_view name) -> cpu::Parameter {
    if (!reader.Required<bool>(name)) return {};
    const Buffer buffer = tensors.NextRead();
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

cpu::Softmaxes ReadSoftmax(XlaSource source, JointTensors& tensors, const Buffer& result) {
  AttributeReader reader(source);
  const Buffer rows = tensors.NextRead();
  Require(!rows.shape.empty() && Elements(rows.shape) == Elements(result.shape) &&
              rows.dtype == DType::kF32 && result.dtype == DType::kF32,
          "the rows of a softmax and the last result must be float32 arrays of one size");
  const auto repeated = [&](std::string_view name, DType dtype) -> Buffer {
    if (!reader.Required<bool>(name)) return {};
    const Buffer buffer = tensors.NextRead();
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

// A call whose addresses are placeholders.
struct Decoded {
  JointTensors tensors;
  JointCall call;
};

Decoded Decode(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets, const XlaSource& all) {
  AttributeReader reader(all.Under("joint."));
  const auto counts = reader.Required<std::span<const int64_t>>("counts");
  const auto norm = reader.Optional<XlaSource>("norm");
  const auto softmax = norm ? std::nullopt : reader.Optional<XlaSource>("softmax");
  JointTensors tensors(reader.Required<std::span<const int64_t>>("reads"), args, rets);
  reader.Finish();
  Require(!counts.empty() && rets.size() == counts.size() + (norm || softmax ? 1 : 0),
          "a joint call has a result for each of its products, and one for normalised rows");

  JointCall joint;
  if (norm || softmax) {
    const Buffer rows = tensors.Result(counts.size());
    if (norm) joint.norm = ReadNorm(*norm, tensors, rows);
    if (softmax) joint.softmax = ReadSoftmax(*softmax, tensors, rows);
    tensors.NoteNormalizedRows();
  }
  size_t known = all.Under("joint.").size() + 1;  // With the key.
  Call call;
  for (size_t i = 0; i < counts.size(); ++i) {
    const XlaSource own = all.Under(std::to_string(i) + ".");
    known += own.size();
    call.attributes = ReadAttributes(own);
    Require(!call.attributes.blas && !call.attributes.ragged_axis,
            "a product of a joint call is dense, and has no scalars or views");
    call.operands.clear();
    for (int64_t j = 0; j < counts[i]; ++j) call.operands.push_back(tensors.NextRead());
    call.results.assign(1, tensors.Result(i));
    joint.members.push_back(MakeProblem(call));
  }
  Require(known == all.size(), "the call has an unknown attribute");
  Require(!tensors.has_more_reads(),
          "attribute reads: it lists more tensors than the products take");
  return {std::move(tensors), std::move(joint)};
}

// Calls visit(pointer) for each address in a call, which may be null.
template <typename Visit>
void ForEachAddress(JointCall& call, const Visit& visit) {
  const auto each = [&](auto&... pointers) { (visit(pointers), ...); };
  if (auto& norm = call.norm) each(norm->from, norm->scale.data, norm->bias.data, norm->to);
  if (call.softmax) {
    cpu::SoftmaxArgs& first = call.softmax->first;
    each(first.from, first.bias, first.mask, first.to);
  }
  for (Problem& member : call.members) {
    // This stops compiling when Tensors gains a field, which then has to be visited below.
    auto& [a, b, bias, residual, z, out, aux, sum, a_scale, a_zero_point, b_scale, b_zero_point,
           b_offset, b_outer_scale, b_outer_offset, multiplier, exponent, out_zero_point, alpha,
           beta] = member.tensors;
    each(a.data, residual.data, a_scale.data, a_zero_point.data, multiplier.data, exponent.data,
         out_zero_point.data, alpha.data, beta.data);
    for (int i = 0; i < 2; ++i) {
      each(b[i].data, bias[i].data, z[i].data, out[i].data, aux[i].data, sum[i].data,
           b_scale[i].data, b_zero_point[i].data, b_offset[i].data, b_outer_scale[i].data,
           b_outer_offset[i].data);
    }
  }
}

}  // namespace

JointCall DecodeJointCall(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                          RawAttributes attributes) {
  thread_local std::map<std::pair<int64_t, int64_t>, Decoded> remembered;
  const XlaSource all(attributes);
  // XLA sorts the attributes by name, so this one is the last.
  Require(all.size() > 0 && all.Last().Find("key"), "attribute key: missing");
  const auto key = all.Get<std::span<const int64_t>>(all.size() - 1, "key");
  Require(key.size() == 2, "attribute key: it must have two numbers");
  auto found = remembered.find({key[0], key[1]});
  if (found == remembered.end()) {
    if (remembered.size() >= kMaxRemembered) remembered.clear();
    found = remembered.emplace(std::pair(key[0], key[1]), Decode(args, rets, all)).first;
  }

  const JointTensors& tensors = found->second.tensors;
  const std::vector<std::byte*> addresses = tensors.Locate(args, rets);
  JointCall call = found->second.call;
  ForEachAddress(call, [&]<typename T>(T*& pointer) {
    if (pointer != nullptr) pointer = reinterpret_cast<T*>(addresses[tensors.NumberOf(pointer)]);
  });
  return call;
}

}  // namespace jax_gemm
