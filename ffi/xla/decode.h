// From XLA's call frame to a Call, and from our exceptions to XLA's errors.
#pragma once

#include <cstddef>
#include <exception>
#include <new>
#include <optional>
#include <span>
#include <string>

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_gemm {

// A dictionary of attributes as XLA passes it. Lookups in ffi::Dictionary would be a third of the
// cost of a tiny product.
struct RawAttributes {
  const XLA_FFI_Attrs* attrs;
};

}  // namespace jax_gemm

template <>
struct xla::ffi::AttrDecoding<jax_gemm::RawAttributes> {
  using Type = jax_gemm::RawAttributes;
  static std::optional<Type> Decode(XLA_FFI_AttrType type, void* attr,
                                    DiagnosticEngine& diagnostic) {
    if (type != XLA_FFI_AttrType_DICTIONARY) return diagnostic.Emit("expected a dictionary");
    return Type{static_cast<const XLA_FFI_Attrs*>(attr)};
  }
};

namespace jax_gemm {

template <typename T>
T Unwrap(const xla::ffi::ErrorOr<T>& value) {
  if (!value.has_value()) throw InvalidCall(value.error().message());
  return *value;
}

Buffer ToBuffer(const xla::ffi::AnyBuffer& buffer);

// Throws InvalidCall.
Call DecodeCall(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                RawAttributes attributes);

// Removes the last result from a decoded call, and returns its bytes.
std::span<std::byte> TakeWorkspace(Call& call);

// No exception may cross the FFI.
template <typename Body>
xla::ffi::Error ReportErrors(const Body& body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const InvalidCall& error) {
    return xla::ffi::Error::InvalidArgument(std::string("jax_gemm: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {xla::ffi::ErrorCode::kResourceExhausted, "jax_gemm: out of host memory for scratch"};
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(std::string("jax_gemm: ") + error.what());
  }
}

}  // namespace jax_gemm
