#include "core/binder.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

namespace jax_gemm {
namespace {

// Keeps every product of sizes, and so every offset and work estimate, far inside 64 bits.
constexpr double kMaxVolume = 0x1p60;

constexpr char kUnequalBlocks[] = "all parameters must cut K into the same equal blocks";

template <typename T>
std::string ToString(std::span<const T> values) {
  std::string text;
  for (const T value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

InvalidCall BadShape(const char* name, std::span<const int64_t> shape, Labels labels,
                     const std::string& what) {
  return InvalidCall(name + (" has shape " + ToString(shape)) + " and axes " + ToString(labels) +
                     ": " + what);
}

void CheckDType(const char* name, DType dtype, Binder::DTypes allowed) {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::string names;
  for (const DType& one : allowed) {
    if (!names.empty()) names += &one + 1 == allowed.end() ? " or " : ", ";
    names += NameOf(one);
  }
  throw InvalidCall(name + (" must be " + names));
}

// `first` is the first part of the same tensor, and may be `part` itself.
void SetPart(const char* name, const Buffer& buffer, Binder::DTypes dtypes, Tensor& part,
             const Tensor& first) {
  CheckDType(name, buffer.dtype, dtypes);
  part = {.data = buffer.data, .dtype = buffer.dtype, .present = true};
  if (part.dtype != first.dtype) {
    throw InvalidCall(std::string("the parts of ") + name + " differ in dtype");
  }
}

}  // namespace

std::span<const Buffer> Binder::Take(const char* name, std::span<const Buffer>& buffers,
                                     size_t count) {
  if (buffers.size() < count) throw InvalidCall(std::string("too few buffers: none for ") + name);
  const std::span<const Buffer> taken = buffers.first(count);
  buffers = buffers.subspan(count);
  return taken;
}

void Binder::Bind(const char* name, Slot slot, Labels labels, std::span<const Buffer>& buffers,
                  std::span<Tensor> parts, DTypes dtypes) {
  for (Tensor& part : parts) {
    const Buffer& buffer = Take(name, buffers, 1).front();
    SetPart(name, buffer, dtypes, part, parts.front());
    BindAxes(name, slot, labels, buffer.shape);
  }
}

void Binder::BindView(const char* name, Slot slot, Labels labels, const View& view,
                      const Buffer& buffer, Tensor& tensor, DTypes dtypes) {
  CheckDType(name, buffer.dtype, dtypes);
  const auto error = [&](const std::string& what) {
    return BadShape(name, view.shape, labels,
                    "with strides " + ToString(view.strides) + " and offset " +
                        std::to_string(view.offset) + " in a buffer " + ToString(buffer.shape) +
                        ", " + what);
  };
  if (buffer.shape.size() != 1) throw error("a view needs a vector");
  BindAxes(name, slot, labels, view.shape);
  tensor = {.data = buffer.data, .dtype = buffer.dtype, .present = true};
  if (std::ranges::count(view.shape, 0) > 0) return;

  if (view.offset < 0 || view.offset >= buffer.shape[0]) throw error("it leaves that buffer");
  int64_t before = view.offset;
  int64_t after = buffer.shape[0] - 1 - view.offset;
  for (size_t i = 0; i < labels.size(); ++i) {
    const int64_t steps = view.shape[i] - 1;
    const int64_t stride = view.strides[i];
    if (steps == 0) continue;
    if (stride < -(before / steps) || stride > after / steps) throw error("it leaves that buffer");
    if (stride == 0 && slot == kOut) throw error("its elements overlap");
    (stride < 0 ? before : after) -= steps * std::abs(stride);
    call_.axes[labels[i]].stride.of[slot] = stride;
  }
  if (tensor.data != nullptr) tensor.data = tensor.At(view.offset);
}

Tensor Binder::Scalar(const char* name, std::span<const Buffer>& buffers, DType dtype) {
  const Buffer& buffer = Take(name, buffers, 1).front();
  CheckDType(name, buffer.dtype, {dtype});
  if (!buffer.shape.empty()) throw BadShape(name, buffer.shape, {}, "it must be a scalar");
  return {.data = buffer.data, .dtype = dtype, .present = true};
}

void Binder::BindWords(Labels labels, std::span<const Buffer> buffers, std::span<Tensor> parts,
                       DType element) {
  BindPanels("b", kB, labels, buffers, parts, {DType::kU32},
             PackedWords(element, KnownSize(labels.back())));
  call_.axes[labels.back()].stride.of[kB] = kPanel * WordsPerUnit(element) / StepsPerUnit(element);
}

void Binder::BindPackedBlocks(const char* name, Labels labels, std::span<const Buffer>& buffers,
                              std::span<Tensor> parts, DTypes dtypes, int64_t block) {
  const std::span<const Buffer> own = Take(name, buffers, parts.size());
  const std::span<const int64_t> shape = own.front().shape;
  const int64_t k = KnownSize(labels.back());
  Require(k > 0, "a K of 0 has no blocks");
  OperandFormat& format = call_.formats.b;
  if (block == 0) {
    const int64_t blocks = shape.size() < 2 ? 1 : shape[shape.size() - 2];
    if (blocks <= 0 || k % blocks != 0 || (format.has_blocks() && blocks != format.blocks)) {
      throw BadShape(name, shape, labels, kUnequalBlocks);
    }
    block = k / blocks;
  }
  format.block = block;
  format.blocks = CeilDiv(k, block);
  BindPanels(name, kBParams, labels, own, parts, dtypes, format.blocks);
}

void Binder::BindOuterBlocks(const char* name, Labels labels, std::span<const Buffer>& buffers,
                             std::span<Tensor> parts, DTypes dtypes, int64_t outer_block) {
  OperandFormat& format = call_.formats.b;
  format.outer_block = outer_block;
  format.outer_blocks = CeilDiv(KnownSize(labels.back()), outer_block);
  std::vector<int64_t> shape;
  for (const int32_t label : labels.first(labels.size() - 2)) shape.push_back(KnownSize(label));
  const int64_t panels = CeilDiv(KnownSize(labels[labels.size() - 2]), kPanel);
  shape.insert(shape.end(), {panels, format.outer_blocks, kPanel});
  for (Tensor& part : parts) {
    const Buffer& buffer = Take(name, buffers, 1).front();
    if (!std::ranges::equal(buffer.shape, shape)) {
      throw BadShape(name, buffer.shape, labels, "packed, it must be " + ToString<int64_t>(shape));
    }
    SetPart(name, buffer, dtypes, part, parts.front());
  }
}

// The buffers are [..., panels, words, kPanel], where a word of parameters is one block.
void Binder::BindPanels(const char* name, Slot slot, Labels labels, std::span<const Buffer> buffers,
                        std::span<Tensor> parts, DTypes dtypes, int64_t words) {
  const size_t rank = labels.size();
  const int64_t n = KnownSize(labels[rank - 2]);
  const int64_t k = KnownSize(labels[rank - 1]);
  const int64_t tail[] = {CeilDiv(n, kPanel), words, kPanel};
  for (size_t part = 0; part < buffers.size(); ++part) {
    const Buffer& buffer = buffers[part];
    SetPart(name, buffer, dtypes, parts[part], parts.front());
    if (buffer.shape.size() != rank + 1 || !std::ranges::equal(buffer.shape.last(3), tail)) {
      throw BadShape(name, buffer.shape, labels,
                     "packed, it must have one more axis, and end in " + ToString<int64_t>(tail));
    }
    std::vector<int64_t> shape(buffer.shape.begin(), buffer.shape.end() - 3);
    shape.insert(shape.end(), {n, k});
    BindAxes(name, slot, labels, shape);
  }
  // These strides are in words. They lead to the right one from the start of a panel and of a unit.
  words = Max<int64_t>(words, 1);
  call_.axes[labels[rank - 1]].stride.of[slot] = kPanel;
  call_.axes[labels[rank - 2]].stride.of[slot] = words;
  int64_t stride = Max<int64_t>(tail[0], 1) * words * kPanel;
  for (size_t i = rank - 2; i-- > 0;) {
    Axis& axis = call_.axes[labels[i]];
    axis.stride.of[slot] = stride;
    Require(static_cast<double>(stride) * static_cast<double>(axis.size) <= kMaxVolume,
            "the problem is too large");
    stride *= Max<int64_t>(axis.size, 1);
  }
}

void Binder::BindBlocks(const char* name, Slot slot, Labels labels, int32_t k,
                        std::span<const Buffer>& buffers, std::span<Tensor> parts, DType dtype) {
  blocked_ = k;
  Bind(name, slot, labels, buffers, parts, {dtype});
  blocked_ = -1;
}

// Start has no strides of its own: it has one element for each row of the sizes.
void Binder::BindGroups(Labels labels, bool has_start, std::span<const Buffer>& buffers) {
  const auto bind = [&](const char* name, const Buffer& buffer, Labels axes) {
    CheckDType(name, buffer.dtype, {DType::kS32});
    BindAxes(name, kSizes, axes, buffer.shape);
    return reinterpret_cast<const int32_t*>(buffer.data);
  };
  const Buffer& sizes = Take("sizes", buffers, 1).front();
  if (has_start) {
    call_.start = bind("start", Take("start", buffers, 1).front(), labels.first(labels.size() - 1));
  }
  if (call_.index.present()) {
    std::vector<int32_t> axes(labels.begin(), labels.end());
    axes.back() = ragged_;
    call_.index.entries = bind("index", Take("index", buffers, 1).front(), axes);
    Axis& ragged = call_.axes[ragged_];
    ragged.stride.of[kSizes] = 0;
    Require(call_.index.lines > 0 || ragged.size == 0, "an index needs a line to point to");
  }
  call_.sizes = bind("sizes", sizes, labels);
}

int64_t Binder::KnownSize(int32_t label) const {
  Require(label >= 0 && label < kMaxAxes && (sized_ >> label & 1U) != 0,
          "the last two axes of a packed b must be one of out and one of a");
  return call_.axes[label].size;
}

void Binder::BindAxes(const char* name, Slot slot, Labels labels, std::span<const int64_t> shape) {
  const auto error = [&](const std::string& what) { return BadShape(name, shape, labels, what); };
  if (labels.size() != shape.size()) throw error("their ranks differ");
  LabelSet seen = 0;
  int64_t stride = 1;
  const bool is_indexed = (slot == kA || slot == kB) && call_.index.Serves(slot);
  for (size_t i = labels.size(); i-- > 0;) {
    const int32_t label = labels[i];
    if (label < 0 || label >= kMaxAxes) {
      throw error("labels must lie in [0, " + std::to_string(kMaxAxes) + ")");
    }
    const LabelSet bit = LabelSet{1} << label;
    if ((seen & bit) != 0) throw error("a label repeats");
    seen |= bit;
    if (static_cast<double>(stride) * static_cast<double>(shape[i]) > kMaxVolume) {
      throw error("the problem is too large");
    }
    if (is_indexed && label == ragged_) {
      if (shape[i] < 0 || shape[i] > INT32_MAX) throw error("it can have at most 2^31 - 1 lines");
      call_.index.lines = static_cast<int32_t>(shape[i]);
      call_.index.stride = std::exchange(stride, stride * Max<int64_t>(shape[i], 1));
      continue;
    }
    Axis& axis = call_.axes[label];
    if (label == blocked_) {
      int64_t& block = call_.formats.b.block;
      const bool divides = shape[i] > 0 && axis.size >= shape[i] && axis.size % shape[i] == 0;
      if (!divides || (block != 0 && block != axis.size / shape[i])) {
        throw error(kUnequalBlocks);
      }
      block = axis.size / shape[i];
      call_.formats.b.blocks = shape[i];
    } else if ((sized_ & bit) == 0) {
      axis.size = shape[i];
      volume_ *= static_cast<double>(Max<int64_t>(shape[i], 1));
      if (shape[i] < 0 || volume_ > kMaxVolume) throw error("the problem is too large");
    } else if (axis.size != shape[i]) {
      throw error("axis " + std::to_string(label) + " has size " + std::to_string(axis.size) +
                  " elsewhere");
    }
    sized_ |= bit;
    axis.stride.of[slot] = stride;
    stride *= Max<int64_t>(shape[i], 1);  // Only an axis that is absent has stride 0.
  }
  call_.labels[slot] = seen;
}

}  // namespace jax_gemm
