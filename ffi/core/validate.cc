#include "core/validate.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>

#include "core/binder.h"

namespace jax_gemm {
namespace {

using enum DType;

// The dtypes that each tensor may have. A new dtype is refused until it is listed here.
constexpr Binder::DTypes kFloats = {kF32, kBF16, kF16};
constexpr Binder::DTypes kPlainA = {kF32, kBF16, kF16, kF64, kC64, kC128};
constexpr Binder::DTypes kEncodedA = {kF32, kBF16, kF16, kS8, kU8, kE4M3, kE5M2};
constexpr Binder::DTypes kQuantizedB = {kS8, kU8, kE4M3, kE5M2};
constexpr Binder::DTypes kOnlyPackedB = {kF32, kBF16, kF16, kS4, kU4, kE2M1, kS6};
constexpr Binder::DTypes kRequantizedOut = {kS8, kU8, kS16};
// Those of parameters in panels. The inner ones are scales and offsets under outer ones.
constexpr Binder::DTypes kPackedFactors = {kF32, kBF16, kF16, kE4M3, kE8M0};
constexpr Binder::DTypes kInnerFactors = {kS8, kU8, kE4M3};
constexpr Binder::DTypes kPackedZeroPoints = {kS32, kS8, kU8};

// The kernels take a block of an fp8 a in one piece.
constexpr int64_t kMaxFp8Block = 512;

bool IsOneOf(DType dtype, Binder::DTypes dtypes) {
  return std::ranges::find(dtypes, dtype) != dtypes.end();
}

void CheckAttributes(const Attributes& attributes) {
  const Epilogue& epilogue = attributes.epilogue;
  const bool adds = attributes.bias_axes || attributes.residual_axes;
  Require(epilogue.activation >= Activation::kNone && epilogue.activation <= Activation::kClamp,
          "unknown activation");
  Require(epilogue.sum_of >= SumOf::kNothing && epilogue.sum_of <= SumOf::kB, "unknown sum_of");
  Require(epilogue.activation != Activation::kClamp || epilogue.clamp_lo <= epilogue.clamp_hi,
          "a clamp needs clamp_lo <= clamp_hi");
  Require(epilogue.derivative == attributes.z_axes.has_value(),
          "derivative and z_axes go together");
  Require((epilogue.sum_of != SumOf::kNothing) == attributes.sum_axes.has_value(),
          "sum_of and sum_axes go together");
  Require(!epilogue.derivative || !(adds || epilogue.aux),
          "the derivative takes no bias, residual or aux");
  Require(epilogue.sum_of != SumOf::kOutput || epilogue.derivative,
          "a sum of the output needs the derivative");
  Require(epilogue.sum_of != SumOf::kB ||
              !(adds || epilogue.aux || epilogue.gated || epilogue.derivative ||
                epilogue.activation != Activation::kNone),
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

void CheckIndex(const Attributes& attributes) {
  const Indexed indexed = attributes.indexed;
  if (indexed == Indexed::kNeither) return;
  Require(indexed == Indexed::kA || indexed == Indexed::kB, "unknown indexed");
  const auto is_ragged = [&](Labels labels) {
    return attributes.ragged_axis && std::ranges::count(labels, *attributes.ragged_axis) > 0;
  };
  Require(is_ragged(indexed == Indexed::kA ? attributes.a_axes : attributes.b_axes),
          "an indexed operand must have the ragged axis");
  Require(!attributes.encoding || (is_ragged(attributes.out_axes) && indexed == Indexed::kA &&
                                   !attributes.encoding->quantize_a),
          "with an encoding, only a can be indexed, with a ragged M and without quantize_a");
  Require(indexed == Indexed::kA || !(attributes.sum_axes || attributes.epilogue.gated),
          "an indexed b is neither summed nor gated");
}

void CheckBlas(const Attributes& attributes, const Blas& blas) {
  const Epilogue& epilogue = attributes.epilogue;
  const bool is_plain =
      !attributes.a_params_axes && !attributes.b_params_axes &&
      !(attributes.encoding && (attributes.encoding->packed || attributes.encoding->quantize_a));
  Require(is_plain && !(epilogue.gated || epilogue.aux || epilogue.derivative ||
                        attributes.sum_axes || attributes.ragged_axis),
          "blas takes no gating, aux, derivative, sum, groups, parameters or packing");
  Require(attributes.residual_axes || !(blas.beta || blas.residual),
          "beta and its view need a residual");
  for (const std::optional<View>& view : {blas.a, blas.b, blas.residual}) {
    Require(!view || !view->in_out || blas.out, "in_out needs a view of out");
  }
}

// Checks the attributes that only parameters in panels have.
void CheckPackedParameters(const Attributes& attributes, const Encoding& encoding, int32_t k) {
  const bool in_panels =
      encoding.packed && std::ranges::count(attributes.b_params_axes.value_or(Labels{}), k) > 0;
  const bool has_outer = encoding.b_outer_scale || encoding.b_outer_offset;
  Require(encoding.b_block >= 0 && encoding.b_outer_block >= 0,
          "b_block and b_outer_block cannot be negative");
  Require((in_panels && encoding.b_scale) ||
              !(encoding.b_offset || has_outer || encoding.b_block > 0 || encoding.b_dtype == kS6),
          "an offset, outer parameters, b_block and int6 need a packed b with scales along K");
  Require(encoding.b_offset || !encoding.b_outer_offset, "b_outer_offset needs b_offset");
  Require(has_outer == (encoding.b_outer_block > 0),
          "outer parameters and b_outer_block go together");
  Require(!has_outer || (encoding.b_block > 0 && encoding.b_outer_block % encoding.b_block == 0),
          "b_outer_block must be a multiple of b_block");
  Require(!encoding.b_zero_point || (encoding.b_dtype != kE2M1 && encoding.b_dtype != kS6),
          "an fp4 or int6 b has no zero point");
}

void CheckTransposed(const Attributes& attributes, const Encoding& encoding, int32_t steps) {
  const auto has_steps = [&](Labels labels) { return std::ranges::count(labels, steps) > 0; };
  Require(has_steps(attributes.b_axes) && has_steps(attributes.out_axes) &&
              !has_steps(attributes.a_axes),
          "b_steps_axis must be an axis of b and of out, and not of a");
  Require(!(attributes.a_params_axes || encoding.quantize_a || encoding.requantize ||
            attributes.epilogue.gated || attributes.blas),
          "with b_steps_axis, there are no parameters of a or out, no gating and no blas");
}

// Returns the label of the axis that b's words and blocks run along.
int32_t CheckEncoding(const Attributes& attributes, const Encoding& encoding) {
  const auto is_summed = [&](int32_t label) {
    return std::ranges::count(attributes.out_axes, label) == 0;
  };
  Require(std::ranges::count_if(attributes.a_axes, is_summed) == 1,
          "an encoded product sums over exactly one axis");
  const int32_t summed = *std::ranges::find_if(attributes.a_axes, is_summed);
  const int32_t k = encoding.b_steps_axis.value_or(summed);
  if (encoding.b_steps_axis) CheckTransposed(attributes, encoding, k);
  const bool has_only_scales = encoding.a_scale && encoding.b_scale && !encoding.packed &&
                               !encoding.a_zero_point && !encoding.b_zero_point;
  Require(has_only_scales || !(attributes.epilogue.derivative || attributes.ragged_axis == summed),
          "an encoded product takes a derivative or a ragged K only if both operands have scales, "
          "and neither is packed or has a zero point");
  Require(attributes.epilogue.sum_of != SumOf::kB, "an encoded product takes no sum of b");
  Require(IsOneOf(encoding.b_dtype, kQuantizedB) ||
              (encoding.packed && IsOneOf(encoding.b_dtype, kOnlyPackedB)),
          "b_dtype must be a quantised type, and only packed can it have other than 8 bits");
  const auto has_panels = [&](int32_t label) {
    if (encoding.b_steps_axis) return label == summed;
    return std::ranges::count(attributes.a_axes, label) == 0 && !is_summed(label);
  };
  Require(!encoding.packed || (attributes.b_axes.size() >= 2 && attributes.b_axes.back() == k &&
                               has_panels(attributes.b_axes.last(2)[0])),
          "the axes of a packed b must end in N and K");
  Require(attributes.a_params_axes.has_value() == (encoding.a_scale || encoding.a_zero_point) &&
              attributes.b_params_axes.has_value() ==
                  (encoding.b_scale || encoding.b_zero_point || encoding.requantize),
          "an operand's parameters and their axes go together");
  Require(!IsFloat(encoding.b_dtype) || !attributes.b_params_axes, "a float b has no parameters");
  Require(!encoding.quantize_a || (!attributes.a_params_axes && attributes.a_axes.back() == k),
          "to be quantised, a must end in K and have no parameters");
  CheckPackedParameters(attributes, encoding, k);
  return k;
}

// Restates the encoding. The elements of a plain tensor, and the size of a block, are known only
// once the buffers are bound.
Formats FormatsOf(const Encoding& encoding) {
  Formats formats;
  if (encoding.a_scale) formats.a.scaling = Scaling::kGiven;
  formats.a.has_zero_point = encoding.a_zero_point;
  if (encoding.quantize_a) formats.a = {.element = kS8, .scaling = Scaling::kDynamic};
  formats.b = {.element = encoding.b_dtype,
               .packing = encoding.packed ? Packing::kPanels : Packing::kNone,
               .scaling = encoding.b_scale ? Scaling::kGiven : Scaling::kNone,
               .has_zero_point = encoding.b_zero_point,
               .has_offset = encoding.b_offset,
               .is_transposed = encoding.b_steps_axis.has_value()};
  if (encoding.requantize) {
    formats.out = {.scaling = Scaling::kFixedPoint,
                   .has_zero_point = true,
                   .scale_type = kS32,
                   .lo = encoding.lo,
                   .hi = encoding.hi};
  }
  return formats;
}

bool IsLinear(const Attributes& attributes) {
  const Epilogue& epilogue = attributes.epilogue;
  return epilogue.activation == Activation::kNone &&
         !(epilogue.gated || epilogue.aux || epilogue.derivative || attributes.sum_axes);
}

// Returns whether the result is an integer, as opposed to a scaled integer or a product of floats.
bool CheckIntegers(const Attributes& attributes, const Formats& formats) {
  const auto& [a, b, out] = formats;
  Require(!IsByte(a.element) || IsByte(b.element) || (a.is_dynamic() && IsInteger(b.element)),
          "an integer a needs an int8 or uint8 b");
  Require(!IsFloat(a.element) || !attributes.a_params_axes, "a float a has no parameters");
  Require(IsFloat(a.element) || !b.is_transposed, "with b_steps_axis, a must be floats");
  Require(!IsFp8(a.element) || !a.has_zero_point, "an fp8 a has no zero point");
  const bool is_exact =
      IsByte(a.element) && a.scaling == Scaling::kNone && b.scaling == Scaling::kNone;
  Require(!is_exact || IsLinear(attributes),
          "an integer result takes no activation, gating or aux");
  Require(is_exact || !attributes.encoding || !attributes.blas,
          "with an encoding, blas needs an integer result");
  Require(!out.is_requantized() || (is_exact && out.lo <= out.hi),
          "requantisation needs integers without scales, and lo <= hi");
  return is_exact;
}

// The buffers that one tensor of this format adds to the call.
size_t CountParameters(const OperandFormat& format) {
  return (format.has_scale() ? 1 : 0) + (format.is_requantized() ? 2 : 0) +
         (format.has_zero_point ? 1 : 0) + (format.has_offset ? 1 : 0);
}

// A gated derivative has two results, from one product.
size_t CountProducts(const Epilogue& epilogue) {
  return epilogue.gated && !epilogue.derivative ? 2 : 1;
}

size_t CountOuterParameters(const std::optional<Encoding>& encoding) {
  if (!encoding) return 0;
  return (encoding->b_outer_scale ? 1 : 0) + (encoding->b_outer_offset ? 1 : 0);
}

// Binds the parameters of a packed b that has blocks.
void BindPackedParameters(Binder& binder, const Attributes& attributes, const Encoding& encoding,
                          std::span<const Buffer>& operands, Tensors& tensors) {
  const Labels axes = attributes.b_params_axes.value_or(Labels{});
  Require(axes.size() >= 2 && std::ranges::equal(axes.last(2), attributes.b_axes.last(2)),
          "the blocks of a packed b must be packed like it");
  Require(!encoding.requantize, "requantisation takes no blocks of K");
  const size_t parts = attributes.epilogue.gated ? 2 : 1;
  const auto inner = [&](const char* name, Tensor* first, Binder::DTypes dtypes) {
    binder.BindPackedBlocks(name, axes, operands, {first, parts}, dtypes, encoding.b_block);
  };
  const auto outer = [&](const char* name, Tensor* first) {
    binder.BindOuterBlocks(name, axes, operands, {first, parts}, kFloats, encoding.b_outer_block);
  };
  if (encoding.b_scale)
    inner("b_scale", tensors.b_scale, encoding.b_outer_scale ? kInnerFactors : kPackedFactors);
  if (encoding.b_zero_point) inner("b_zero_point", tensors.b_zero_point, kPackedZeroPoints);
  if (encoding.b_offset)
    inner("b_offset", tensors.b_offset, encoding.b_outer_offset ? kInnerFactors : kPackedFactors);
  if (encoding.b_outer_scale) outer("b_outer_scale", tensors.b_outer_scale);
  if (encoding.b_outer_offset) outer("b_outer_offset", tensors.b_outer_offset);
}

void BindParameters(Binder& binder, const Attributes& attributes, const Formats& formats, int32_t k,
                    std::span<const Buffer> operands, Tensors& tensors) {
  const auto of_a = [&](const char* name, Tensor& tensor, DType dtype) {
    binder.BindBlocks(name, kAParams, attributes.a_params_axes.value_or(Labels{}), k, operands,
                      {&tensor, 1}, dtype);
  };
  const Labels b_axes = attributes.b_params_axes.value_or(Labels{});
  const auto of_b = [&](const char* name, std::span<Tensor> parts, DType dtype) {
    binder.BindBlocks(name, kBParams, b_axes, k, operands, parts, dtype);
  };
  const size_t parts = CountProducts(attributes.epilogue);
  const auto& [a, b, out] = formats;
  if (a.has_scale()) of_a("a_scale", tensors.a_scale, a.scale_type);
  if (a.has_zero_point) of_a("a_zero_point", tensors.a_zero_point, kS32);
  if (attributes.encoding && b.is_packed() && std::ranges::count(b_axes, k) > 0) {
    return BindPackedParameters(binder, attributes, *attributes.encoding, operands, tensors);
  }
  if (b.has_scale()) of_b("b_scale", {tensors.b_scale, parts}, b.scale_type);
  if (b.has_zero_point) of_b("b_zero_point", {tensors.b_zero_point, parts}, kS32);
  if (out.is_requantized()) {
    of_b("multiplier", {&tensors.multiplier, 1}, out.scale_type);
    of_b("exponent", {&tensors.exponent, 1}, out.scale_type);
  }
  if (out.has_zero_point) of_b("out_zero_point", {&tensors.out_zero_point, 1}, kS32);
}

// Checks the blocks that the parameters turned out to have along the axis `k`, and gives them to an
// a that has parameters along it too, or is to be quantised.
void CompleteBlocks(int32_t k, ValidCall& valid) {
  const Tensors& tensors = valid.tensors;
  const int64_t depth = valid.axes[k].size;
  auto& [a, b, out] = valid.formats;
  const bool a_has_blocks = (valid.labels[kAParams] >> k & 1U) != 0;
  Require(!a_has_blocks || (IsFp8(a.element) && IsFp8(b.element) && !b.is_packed() &&
                            (valid.labels[kBParams] >> k & 1U) != 0),
          "a has scales along K only if a and b are fp8, and b is unpacked and has them too");
  if (!b.has_blocks()) {
    Require(!a.is_dynamic() || IsByte(b.element),
            "without blocks of K, an integer a needs an int8 or uint8 b");
    return;
  }
  Require(!a_has_blocks || b.block <= kMaxFp8Block, "a's blocks can have at most 512 steps");
  Require(b.block % StepsPerUnit(b.element) == 0, "blocks of K must be whole words of b");
  Require(!IsByte(a.element) || (a.is_dynamic() && b.is_packed() && b.has_scale()),
          "blocks of K need a product of floats, or quantize_a and a packed b with scales");
  if (b.has_scale()) b.scale_type = tensors.b_scale[0].dtype;

  // A block that is longer than K means the same at any length. It is cut down to one that suits
  // every kernel, so that none has to allow for a huge one.
  constexpr int64_t kWholeSteps = 32;
  const int64_t per_outer_block = Min(b.outer_block / b.block, b.blocks);
  if (b.block > depth) b.block = RoundUp(depth, kWholeSteps);
  b.outer_block = per_outer_block * b.block;
  if (a.is_dynamic() || a_has_blocks) {
    a.block = b.block;
    a.blocks = b.blocks;
  }
}

void CheckClamp(const OperandFormat& out) {
  const DTypeTraits traits = TraitsOf(out.element);
  const int32_t values = 1 << traits.bits;
  const int32_t least = traits.kind == DTypeKind::kUnsigned ? 0 : -values / 2;
  Require(out.lo >= least && out.hi < least + values, "lo and hi must fit out's dtype");
}

// Hands out the buffers in the order that docs/ffi.md gives, and completes the formats from them.
void BindBuffers(const Call& call, ValidCall& valid) {
  const Attributes& attributes = call.attributes;
  const Epilogue& epilogue = attributes.epilogue;
  const int32_t k = attributes.encoding ? CheckEncoding(attributes, *attributes.encoding) : -1;
  Require(attributes.encoding || !(attributes.a_params_axes || attributes.b_params_axes),
          "parameters need an encoding");
  const size_t parts = epilogue.gated ? 2 : 1;
  const size_t products = CountProducts(epilogue);
  const size_t outputs = epilogue.derivative ? parts : 1;
  Formats& formats = valid.formats;
  if (attributes.encoding) formats = FormatsOf(*attributes.encoding);
  Tensors& tensors = valid.tensors;
  valid.index.operand = attributes.indexed;
  Binder binder(valid, attributes.ragged_axis.value_or(-1));

  std::span<const Buffer> operands = call.operands;
  std::span<const Buffer> results = call.results;
  const Blas blas = attributes.blas.value_or(Blas{});
  if (attributes.blas) CheckBlas(attributes, blas);
  const auto bind = [&](const char* name, Slot slot, Labels labels, const std::optional<View>& view,
                        std::span<Tensor> targets, Binder::DTypes dtypes) {
    std::span<const Buffer>& own = slot == kOut ? results : operands;
    if (!view) return binder.Bind(name, slot, labels, own, targets, dtypes);
    std::span<const Buffer> of_out = call.results;
    const Buffer& buffer = Binder::Take(name, view->in_out ? of_out : own, 1).front();
    binder.BindView(name, slot, labels, *view, buffer, targets.front(), dtypes);
  };

  bind("a", kA, attributes.a_axes, blas.a, {&tensors.a, 1},
       formats.a.is_dynamic() ? kFloats : (attributes.encoding ? kEncodedA : kPlainA));
  if (!formats.a.is_dynamic()) formats.a.element = tensors.a.dtype;
  const bool is_exact = CheckIntegers(attributes, formats);
  const bool is_wide = IsWide(tensors.a.dtype);
  Require(!valid.index.present() || IsOneOf(tensors.a.dtype, kFloats),
          "with an index, a must be float32, bfloat16 or float16");
  Require(!is_wide || IsLinear(attributes),
          "float64 and complex products take no activation, gating, aux, derivative or sum");
  const DType accumulator = is_exact ? kS32 : (is_wide ? tensors.a.dtype : kF32);
  const Binder::DTypes only_that = {accumulator};
  const Binder::DTypes sums = accumulator == kF32 ? kFloats : only_that;
  const std::span<const Buffer> packed =
      Binder::Take("b", operands, formats.b.is_packed() ? parts : 0);
  if (!formats.b.is_packed()) {
    const Binder::DTypes named = {formats.b.element};
    bind("b", kB, attributes.b_axes, blas.b, {tensors.b, products},
         attributes.encoding ? named : sums);
    formats.b.element = tensors.b[0].dtype;
  }
  if (attributes.bias_axes)
    binder.Bind("bias", kBias, *attributes.bias_axes, operands, {tensors.bias, parts}, sums);
  if (attributes.residual_axes) {
    bind("residual", kResidual, *attributes.residual_axes, blas.residual, {&tensors.residual, 1},
         sums);
  }
  if (attributes.z_axes)
    binder.Bind("z", kZ, *attributes.z_axes, operands, {tensors.z, parts}, kFloats);
  const std::span<const Buffer> parameters = Binder::Take(
      "the parameters", operands,
      CountParameters(formats.a) + CountParameters(formats.out) +
          products * (CountParameters(formats.b) + CountOuterParameters(attributes.encoding)));
  if (attributes.sizes_axes)
    binder.BindGroups(*attributes.sizes_axes, attributes.start_axes.has_value(), operands);
  if (blas.alpha) tensors.alpha = Binder::Scalar("alpha", operands, accumulator);
  if (blas.beta) tensors.beta = Binder::Scalar("beta", operands, accumulator);
  if (blas.out) {
    const Buffer& vector = Binder::Take("the vector of out", operands, 1).front();
    Require(!results.empty() && results[0].data == vector.data,
            "the vector of out must be aliased to the result");
  }
  Require(operands.empty(), "more operands than the attributes call for");

  bind("out", kOut, attributes.out_axes, blas.out, {tensors.out, outputs},
       formats.out.is_requantized() ? kRequantizedOut : sums);
  formats.out.element = tensors.out[0].dtype;
  if (epilogue.aux)
    binder.Bind("aux", kOut, attributes.out_axes, results, {tensors.aux, parts}, kFloats);
  if (attributes.sum_axes)
    binder.Bind("sum", kSum, *attributes.sum_axes, results, {tensors.sum, outputs}, kFloats);
  Require(results.empty(), "more results than the attributes call for");
  Require(!epilogue.aux || tensors.aux[0].dtype == tensors.out[0].dtype,
          "aux must have out's dtype");
  if (formats.out.is_requantized()) CheckClamp(formats.out);

  // These need to know N, which only out tells.
  if (formats.b.is_packed())
    binder.BindWords(attributes.b_axes, packed, tensors.b, formats.b.element);
  BindParameters(binder, attributes, formats, k, parameters, tensors);
  if (attributes.encoding) CompleteBlocks(k, valid);
}

// The kernels would read what they have already overwritten.
void CheckAliases(const Call& call, const Tensors& tensors) {
  const Attributes& attributes = call.attributes;
  if (attributes.blas && attributes.blas->out) return;
  const bool may_update = attributes.residual_axes &&
                          std::ranges::equal(*attributes.residual_axes, attributes.out_axes) &&
                          tensors.residual.dtype == tensors.out[0].dtype &&
                          !(attributes.blas && attributes.blas->residual);
  for (const Buffer& result : call.results) {
    const auto shares = [&](const Buffer& operand) {
      return operand.data == result.data && std::ranges::count(operand.shape, 0) == 0;
    };
    if (result.data == nullptr || std::ranges::count(result.shape, 0) > 0) continue;
    const bool updates =
        may_update && result.data == tensors.out[0].data && result.data == tensors.residual.data;
    Require(std::ranges::count_if(call.operands, shares) <= (updates ? 1 : 0),
            "only out may be aliased, and only to a residual with its axes and dtype");
  }
}

// Returns the label of the groups, as a set.
LabelSet CheckGroups(const ValidCall& valid, int32_t ragged, int32_t group, SumOf sum_of) {
  const auto& labels_of = valid.labels;
  Require(ragged >= 0 && ragged < kMaxAxes && ((labels_of[kA] >> ragged) & 1U) != 0,
          "ragged_axis must be an axis of a");
  const LabelSet ragged_set = LabelSet{1} << ragged;
  const LabelSet group_set = LabelSet{1} << group;
  const bool ragged_m = (labels_of[kOut] & ragged_set) != 0;
  const LabelSet also_ragged = labels_of[ragged_m ? kOut : kB];
  const LabelSet grouped = labels_of[ragged_m ? kB : kOut];
  Require(((grouped | labels_of[kSizes]) & ragged_set) == 0 && (also_ragged & ragged_set) != 0,
          "the ragged axis must be in a and in one of b and out, and not in sizes");
  Require((grouped & group_set) != 0 && ((labels_of[kA] | also_ragged) & group_set) == 0,
          "the axis of the groups must be in just the one of b and out that is not ragged");
  Require((labels_of[kSizes] & ~group_set & ~(labels_of[kA] & also_ragged)) == 0,
          "the leading axes of sizes must be in both ragged tensors");
  Require(sum_of == SumOf::kNothing || (sum_of == SumOf::kB && !ragged_m),
          "the only sum of a grouped product is that of b, over a ragged K");
  Require(Max(valid.axes[ragged].size, valid.axes[group].size) <= INT32_MAX,
          "there can be at most 2^31 - 1 groups, and as many ragged rows");
  return group_set;
}

void CheckRoles(const ValidCall& valid, const Attributes& attributes) {
  const auto& labels_of = valid.labels;
  const SumOf sum_of = attributes.epilogue.sum_of;
  const LabelSet group =
      attributes.ragged_axis && attributes.sizes_axes
          ? CheckGroups(valid, *attributes.ragged_axis, attributes.sizes_axes->back(), sum_of)
          : 0;
  Require(((labels_of[kA] ^ labels_of[kB]) & ~(labels_of[kOut] | group)) == 0,
          "an axis of only one of a and b must be in out");
  Require((labels_of[kOut] & ~(labels_of[kA] | labels_of[kB] | group)) == 0,
          "every axis of out must be in a or b");
  Require((((labels_of[kBias] & ~group) | labels_of[kResidual] | labels_of[kZ] | labels_of[kSum]) &
           ~labels_of[kOut]) == 0,
          "every axis of bias, residual, z and sum must be in out");
  // Each group of a ragged K has sums of its own, and so may have scales of its own for them.
  const LabelSet group_of_sums = valid.formats.b.has_blocks() ? 0 : group & labels_of[kOut];
  Require((labels_of[kAParams] & ~(labels_of[kA] | group_of_sums)) == 0 &&
              (labels_of[kBParams] & ~(labels_of[kB] | group_of_sums)) == 0,
          "the axes of an operand's parameters must be its own, or the groups of a ragged K");
  Require(!attributes.ragged_axis || !attributes.encoding ||
              (group >> attributes.encoding->b_steps_axis.value_or(kMaxAxes) & 1U) == 0,
          "b_steps_axis cannot be the axis of the groups");
  if (sum_of != SumOf::kB) return;
  Require(labels_of[kSum] == ((labels_of[kB] | group) & labels_of[kOut]),
          "a sum of b must have the axes that b shares with out, and that of any groups");
  for (int label = 0; label < kMaxAxes; ++label) {
    const bool only_in_a = (((labels_of[kOut] & ~labels_of[kSum]) >> label) & 1U) != 0;
    Require(!only_in_a || valid.axes[label].size > 0, "a sum of b needs a product with rows");
  }
}

}  // namespace

ValidCall Validate(const Call& call) {
  CheckAttributes(call.attributes);
  CheckIndex(call.attributes);
  ValidCall valid{};
  BindBuffers(call, valid);
  CheckRoles(valid, call.attributes);
  CheckAliases(call, valid.tensors);
  return valid;
}

}  // namespace jax_gemm
