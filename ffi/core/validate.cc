#include "core/validate.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace jax_gemm {
namespace {

// Keeps every product of sizes, and so every offset and work estimate, far inside 64 bits.
constexpr double kMaxVolume = 0x1p60;

template <typename T>
std::string ToString(std::span<const T> values) {
  std::string text;
  for (const T value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

void Require(bool condition, const char* message) {
  if (!condition) throw InvalidCall(message);
}

void CheckAttributes(const Attributes& attributes) {
  const Epilogue& e = attributes.epilogue;
  const bool adds = attributes.bias_axes || attributes.residual_axes;
  Require(e.activation >= Activation::kNone && e.activation <= Activation::kClamp,
          "unknown activation");
  Require(e.sum_of >= SumOf::kNothing && e.sum_of <= SumOf::kB, "unknown sum_of");
  Require(e.activation != Activation::kClamp || e.clamp_lo <= e.clamp_hi,
          "a clamp needs clamp_lo <= clamp_hi");
  Require(e.derivative == attributes.z_axes.has_value(), "derivative and z_axes go together");
  Require((e.sum_of != SumOf::kNothing) == attributes.sum_axes.has_value(),
          "sum_of and sum_axes go together");
  Require(!e.derivative || !(adds || e.aux), "the derivative takes no bias, residual or aux");
  Require(e.sum_of != SumOf::kOutput || e.derivative, "a sum of the output needs the derivative");
  Require(e.sum_of != SumOf::kB ||
              !(adds || e.aux || e.gated || e.derivative || e.activation != Activation::kNone),
          "a sum of b takes no other epilogue");
  const Hints& hints = attributes.hints;
  Require(hints.sm_count.value_or(1) > 0, "sm_count must be positive, or absent");
  Require(
      std::min({hints.avg_m.value_or(0), hints.avg_n.value_or(0), hints.avg_k.value_or(0)}) >= 0,
      "avg_m, avg_n and avg_k cannot be negative");

  const std::optional<Labels>& sizes = attributes.sizes_axes;
  Require(sizes.has_value() == attributes.ragged_axis.has_value(),
          "ragged_axis and sizes_axes go together");
  Require(!sizes || !sizes->empty(), "sizes_axes must end in the axis of the groups");
  Require(!attributes.start_axes || (sizes && std::ranges::equal(*attributes.start_axes,
                                                                 sizes->first(sizes->size() - 1))),
          "start_axes must be all but the last of sizes_axes");
}

// Hands a call's buffers to their slots in order, and learns each label's size and strides.
class Binder {
 public:
  explicit Binder(ValidCall& call) : call_(call) {}

  void Bind(const char* name, Slot slot, Labels labels, std::span<const Buffer>& buffers,
            std::span<Tensor> parts) {
    for (Tensor& part : parts) {
      const Buffer& buffer = Next(name, buffers);
      if (buffer.dtype > DType::kF16) {
        throw InvalidCall(std::string(name) + " must be float32, bfloat16 or float16");
      }
      part = {.data = buffer.data, .dtype = buffer.dtype, .present = true};
      if (part.dtype != parts.front().dtype) {
        throw InvalidCall(std::string("the parts of ") + name + " differ in dtype");
      }
      BindAxes(name, slot, labels, buffer.shape);
    }
  }

  // Start has no strides of its own: it has one element for each row of the sizes.
  void BindGroups(Labels labels, bool has_start, std::span<const Buffer>& buffers) {
    const auto bind = [&](const char* name, const Buffer& buffer, Labels axes) {
      if (buffer.dtype != DType::kS32) throw InvalidCall(std::string(name) + " must be int32");
      BindAxes(name, kSizes, axes, buffer.shape);
      return reinterpret_cast<const int32_t*>(buffer.data);
    };
    const Buffer& sizes = Next("sizes", buffers);
    if (has_start)
      call_.start = bind("start", Next("start", buffers), labels.first(labels.size() - 1));
    call_.sizes = bind("sizes", sizes, labels);
  }

 private:
  static const Buffer& Next(const char* name, std::span<const Buffer>& buffers) {
    if (buffers.empty()) throw InvalidCall(std::string("too few buffers: none for ") + name);
    const Buffer& buffer = buffers.front();
    buffers = buffers.subspan(1);
    return buffer;
  }

  void BindAxes(const char* name, Slot slot, Labels labels, std::span<const int64_t> shape) {
    const auto error = [&](const std::string& what) {
      return InvalidCall(name + (" has shape " + ToString(shape)) + " and axes " +
                         ToString(labels) + ": " + what);
    };
    if (labels.size() != shape.size()) throw error("their ranks differ");
    LabelSet seen = 0;
    int64_t stride = 1;
    for (size_t i = labels.size(); i-- > 0;) {
      const int32_t label = labels[i];
      if (label < 0 || label >= kMaxAxes) {
        throw error("labels must lie in [0, " + std::to_string(kMaxAxes) + ")");
      }
      const LabelSet bit = LabelSet{1} << label;
      if ((seen & bit) != 0) throw error("a label repeats");
      Axis& axis = call_.axes[label];
      if ((sized_ & bit) == 0) {
        axis.size = shape[i];
        volume_ *= static_cast<double>(Max<int64_t>(shape[i], 1));
        if (shape[i] < 0 || volume_ > kMaxVolume) throw error("the problem is too large");
      } else if (axis.size != shape[i]) {
        throw error("axis " + std::to_string(label) + " has size " + std::to_string(axis.size) +
                    " elsewhere");
      }
      seen |= bit;
      sized_ |= bit;
      axis.stride.of[slot] = stride;
      stride *= Max<int64_t>(shape[i], 1);  // Only an axis that is absent has stride 0.
    }
    call_.labels[slot] = seen;
  }

  ValidCall& call_;
  LabelSet sized_ = 0;
  double volume_ = 1;
};

void BindBuffers(const Call& call, ValidCall& valid) {
  const Attributes& at = call.attributes;
  const Epilogue& e = at.epilogue;
  const size_t parts = e.gated ? 2 : 1;
  const size_t outputs = e.derivative ? parts : 1;
  Tensors& t = valid.tensors;
  Binder binder(valid);

  std::span<const Buffer> operands = call.operands;
  binder.Bind("a", kA, at.a_axes, operands, {&t.a, 1});
  binder.Bind("b", kB, at.b_axes, operands, {t.b, e.derivative ? 1 : parts});
  if (at.bias_axes) binder.Bind("bias", kBias, *at.bias_axes, operands, {t.bias, parts});
  if (at.residual_axes) {
    binder.Bind("residual", kResidual, *at.residual_axes, operands, {&t.residual, 1});
  }
  if (at.z_axes) binder.Bind("z", kZ, *at.z_axes, operands, {t.z, parts});
  if (at.sizes_axes) binder.BindGroups(*at.sizes_axes, at.start_axes.has_value(), operands);
  Require(operands.empty(), "more operands than the attributes call for");

  std::span<const Buffer> results = call.results;
  binder.Bind("out", kOut, at.out_axes, results, {t.out, outputs});
  if (e.aux) binder.Bind("aux", kOut, at.out_axes, results, {t.aux, parts});
  if (at.sum_axes) binder.Bind("sum", kSum, *at.sum_axes, results, {t.sum, outputs});
  Require(results.empty(), "more results than the attributes call for");
  Require(!e.aux || t.aux[0].dtype == t.out[0].dtype, "aux must have out's dtype");
}

// Returns the label of the groups, as a set.
LabelSet CheckGroups(const ValidCall& valid, int32_t ragged, int32_t group, SumOf sum_of) {
  const auto& of = valid.labels;
  Require(ragged >= 0 && ragged < kMaxAxes && ((of[kA] >> ragged) & 1U) != 0,
          "ragged_axis must be an axis of a");
  const LabelSet ragged_set = LabelSet{1} << ragged;
  const LabelSet group_set = LabelSet{1} << group;
  const bool ragged_m = (of[kOut] & ragged_set) != 0;
  const LabelSet also_ragged = of[ragged_m ? kOut : kB];
  const LabelSet grouped = of[ragged_m ? kB : kOut];
  Require(((grouped | of[kSizes]) & ragged_set) == 0 && (also_ragged & ragged_set) != 0,
          "the ragged axis must be in a and in one of b and out, and not in sizes");
  Require((grouped & group_set) != 0 && ((of[kA] | also_ragged) & group_set) == 0,
          "the axis of the groups must be in just the one of b and out that is not ragged");
  Require((of[kSizes] & ~group_set & ~(of[kA] & also_ragged)) == 0,
          "the leading axes of sizes must be in both ragged tensors");
  Require(sum_of == SumOf::kNothing || (sum_of == SumOf::kB && !ragged_m),
          "the only sum of a grouped product is that of b, over a ragged K");
  Require(Max(valid.axes[ragged].size, valid.axes[group].size) <= INT32_MAX,
          "there can be at most 2^31 - 1 groups, and as many ragged rows");
  return group_set;
}

void CheckRoles(const ValidCall& valid, const Attributes& attributes) {
  const auto& of = valid.labels;
  const SumOf sum_of = attributes.epilogue.sum_of;
  const LabelSet group =
      attributes.ragged_axis && attributes.sizes_axes
          ? CheckGroups(valid, *attributes.ragged_axis, attributes.sizes_axes->back(), sum_of)
          : 0;
  Require(((of[kA] ^ of[kB]) & ~(of[kOut] | group)) == 0,
          "an axis of only one of a and b must be in out");
  Require((of[kOut] & ~(of[kA] | of[kB] | group)) == 0, "every axis of out must be in a or b");
  Require((((of[kBias] & ~group) | of[kResidual] | of[kZ] | of[kSum]) & ~of[kOut]) == 0,
          "every axis of bias, residual, z and sum must be in out");
  if (sum_of != SumOf::kB) return;
  Require(of[kSum] == ((of[kB] | group) & of[kOut]),
          "a sum of b must have the axes that b shares with out, and that of any groups");
  for (int label = 0; label < kMaxAxes; ++label) {
    const bool only_in_a = (((of[kOut] & ~of[kSum]) >> label) & 1U) != 0;
    Require(!only_in_a || valid.axes[label].size > 0, "a sum of b needs a product with rows");
  }
}

}  // namespace

ValidCall Validate(const Call& call) {
  CheckAttributes(call.attributes);
  ValidCall valid{};
  BindBuffers(call, valid);
  CheckRoles(valid, call.attributes);
  return valid;
}

}  // namespace jax_gemm
