#include "xla/decode.h"

#include "xla/attributes.h"
#include "xla/source.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

DType ToDType(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F32:
      return DType::kF32;
    case ffi::DataType::BF16:
      return DType::kBF16;
    case ffi::DataType::F16:
      return DType::kF16;
    case ffi::DataType::S8:
      return DType::kS8;
    case ffi::DataType::U8:
      return DType::kU8;
    case ffi::DataType::F8E4M3FN:
      return DType::kE4M3;
    case ffi::DataType::F8E5M2:
      return DType::kE5M2;
    case ffi::DataType::F8E8M0FNU:
      return DType::kE8M0;
    case ffi::DataType::S16:
      return DType::kS16;
    case ffi::DataType::U32:
      return DType::kU32;
    case ffi::DataType::S32:
      return DType::kS32;
    case ffi::DataType::F64:
      return DType::kF64;
    case ffi::DataType::C64:
      return DType::kC64;
    case ffi::DataType::C128:
      return DType::kC128;
    default:
      return DType::kOther;
  }
}

}  // namespace

Buffer ToBuffer(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {.data = static_cast<std::byte*>(buffer.untyped_data()),
          .dtype = ToDType(buffer.element_type()),
          .shape = {shape.begin(), shape.size()}};
}

Call DecodeCall(ffi::RemainingArgs args, ffi::RemainingRets rets, RawAttributes attributes) {
  Call call;
  call.attributes = ReadAttributes(XlaSource(attributes));
  call.operands.reserve(args.size());
  call.results.reserve(rets.size());
  for (size_t i = 0; i < args.size(); ++i) {
    call.operands.push_back(ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(i))));
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    call.results.push_back(ToBuffer(*Unwrap(rets.get<ffi::AnyBuffer>(i))));
  }
  return call;
}

std::span<std::byte> TakeWorkspace(Call& call) {
  if (call.results.empty() || call.results.back().dtype != DType::kU8 ||
      call.results.back().shape.size() != 1) {
    throw InvalidCall("the last result must be the workspace, a vector of uint8");
  }
  const Buffer workspace = call.results.back();
  call.results.pop_back();
  return {workspace.data, static_cast<size_t>(workspace.shape[0])};
}

}  // namespace jax_gemm
