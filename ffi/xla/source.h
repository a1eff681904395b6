// XLA's attributes, as a source for AttributeReader.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/call.h"
#include "xla/attributes.h"
#include "xla/decode.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_gemm::Activation);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_gemm::SumOf);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_gemm::Indexed);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_gemm::DType);

namespace jax_gemm {

class XlaSource {
 public:
  explicit XlaSource(RawAttributes attributes) : attrs_(attributes.attrs), end_(attrs_->size) {}

  size_t size() const { return end_ - begin_; }

  // The entries whose names begin with a prefix, under the rest of those names. XLA sorts the
  // entries by name, so they are adjacent.
  XlaSource Under(std::string_view prefix) const {
    XlaSource part = *this;
    while (part.begin_ < end_ && !Name(part.begin_).starts_with(prefix)) ++part.begin_;
    part.end_ = part.begin_;
    while (part.end_ < end_ && Name(part.end_).starts_with(prefix)) ++part.end_;
    part.prefix_ += prefix.size();
    return part;
  }

  // Only the last entry. There must be one.
  XlaSource Last() const {
    XlaSource part = *this;
    part.begin_ = end_ - 1;
    return part;
  }

  JG_INLINE std::optional<size_t> Find(std::string_view name) const {
    for (size_t i = begin_; i < end_; ++i) {
      const std::string_view key = Name(i);
      if (key.size() == name.size() && std::memcmp(key.data(), name.data(), name.size()) == 0) {
        return i;
      }
    }
    return std::nullopt;
  }

  template <typename T>
  T Get(size_t entry, std::string_view name) const {
    if constexpr (kIsSpan<T>) {
      const auto values = Get<xla::ffi::Span<typename T::element_type>>(entry, name);
      return {values.begin(), values.size()};
    } else if constexpr (std::is_same_v<T, XlaSource>) {
      return XlaSource(Get<RawAttributes>(entry, name));
    } else {
      xla::ffi::DiagnosticEngine diagnostic;
      const std::optional<T> value =
          xla::ffi::AttrDecoding<T>::Decode(attrs_->types[entry], attrs_->attrs[entry], diagnostic);
      if (value) return *value;
      throw InvalidCall("attribute " + std::string(name) + ": " + diagnostic.Result());
    }
  }

 private:
  JG_INLINE std::string_view Name(size_t entry) const {
    const XLA_FFI_ByteSpan& key = *attrs_->names[entry];
    return {key.ptr + prefix_, key.len - prefix_};
  }

  const XLA_FFI_Attrs* attrs_;
  size_t begin_ = 0;
  size_t end_;
  size_t prefix_ = 0;
};

}  // namespace jax_gemm
