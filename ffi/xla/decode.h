// From XLA's call frame to a Call, and from our exceptions to XLA's errors.
#pragma once

#include <cstddef>
#include <exception>
#include <span>
#include <string>

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_gemm {

// Throws InvalidCall.
Call DecodeCall(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                xla::ffi::Dictionary attributes);

// Removes the last result from a decoded call, and returns its bytes.
std::span<std::byte> TakeWorkspace(xla::ffi::RemainingRets rets, Call& call);

// No exception may cross the FFI.
template <typename Body>
xla::ffi::Error ReportErrors(const Body& body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const InvalidCall& error) {
    return xla::ffi::Error::InvalidArgument(std::string("jax_gemm: ") + error.what());
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(std::string("jax_gemm: ") + error.what());
  }
}

}  // namespace jax_gemm
