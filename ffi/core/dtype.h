// The element types, and the one table that says what each of them is.
//
// Exported programs store some of these numbers, so they are permanent. Their order means nothing:
// every question about a dtype is answered from its row in TraitsOf.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/portability.h"

namespace jax_gemm {

// NOLINTNEXTLINE(performance-enum-size): it crosses the FFI as int32.
enum class DType : int32_t {
  kF32 = 0,
  kBF16 = 1,
  kF16 = 2,
  kS8 = 3,
  kU8 = 4,
  kS4 = 5,  // Only inside packed words.
  kE4M3 = 6,
  kE5M2 = 7,
  kS16 = 8,
  kS32 = 9,
  kU32 = 10,
  kF64 = 11,
  kC64 = 12,
  kC128 = 13,
  kOther = 14,  // Stands for every type that we do not know.
  kU4 = 15,     // Only inside packed words.
  kE2M1 = 16,   // Only inside packed words.
  kE8M0 = 17,   // Only for parameters. The byte b stands for 2^(b - 127), and 255 for NaN.
  kS6 = 18,     // Only inside packed words, as the element plus 32.
};

// The numbers of the dtypes lie in [0, kMaxDTypes).
inline constexpr int kMaxDTypes = 32;

enum class DTypeKind : uint8_t {
  kUnknown,
  kFloat,       // A float that any tensor may have, and whose products are summed in float32.
  kSmallFloat,  // A float that only quantised operands have.
  kExponent,    // A power of two, which only parameters are.
  kSigned,
  kUnsigned,
  kDouble,
  kComplex,
};

struct DTypeTraits {
  std::string_view name;  // As NumPy spells it, if it has the type.
  int bits;
  DTypeKind kind;
};

// The table. An enumerator without a row does not compile.
JG_BEGIN_EXHAUSTIVE
constexpr DTypeTraits TraitsOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return {.name = "float32", .bits = 32, .kind = DTypeKind::kFloat};
    case DType::kBF16:
      return {.name = "bfloat16", .bits = 16, .kind = DTypeKind::kFloat};
    case DType::kF16:
      return {.name = "float16", .bits = 16, .kind = DTypeKind::kFloat};
    case DType::kS8:
      return {.name = "int8", .bits = 8, .kind = DTypeKind::kSigned};
    case DType::kU8:
      return {.name = "uint8", .bits = 8, .kind = DTypeKind::kUnsigned};
    case DType::kS4:
      return {.name = "int4", .bits = 4, .kind = DTypeKind::kSigned};
    case DType::kE4M3:
      return {.name = "float8_e4m3fn", .bits = 8, .kind = DTypeKind::kSmallFloat};
    case DType::kE5M2:
      return {.name = "float8_e5m2", .bits = 8, .kind = DTypeKind::kSmallFloat};
    case DType::kS16:
      return {.name = "int16", .bits = 16, .kind = DTypeKind::kSigned};
    case DType::kS32:
      return {.name = "int32", .bits = 32, .kind = DTypeKind::kSigned};
    case DType::kU32:
      return {.name = "uint32", .bits = 32, .kind = DTypeKind::kUnsigned};
    case DType::kF64:
      return {.name = "float64", .bits = 64, .kind = DTypeKind::kDouble};
    case DType::kC64:
      return {.name = "complex64", .bits = 64, .kind = DTypeKind::kComplex};
    case DType::kC128:
      return {.name = "complex128", .bits = 128, .kind = DTypeKind::kComplex};
    case DType::kU4:
      return {.name = "uint4", .bits = 4, .kind = DTypeKind::kUnsigned};
    case DType::kE2M1:
      return {.name = "float4_e2m1fn", .bits = 4, .kind = DTypeKind::kSmallFloat};
    case DType::kE8M0:
      return {.name = "float8_e8m0fnu", .bits = 8, .kind = DTypeKind::kExponent};
    case DType::kS6:
      return {.name = "int6", .bits = 6, .kind = DTypeKind::kSigned};
    case DType::kOther:
      break;
  }
  return {.name = "unknown", .bits = 8, .kind = DTypeKind::kUnknown};
}
JG_END_EXHAUSTIVE

constexpr std::string_view NameOf(DType dtype) { return TraitsOf(dtype).name; }

// Returns kOther for a name that is not in the table.
constexpr DType DTypeNamed(std::string_view name) {
  for (int number = 0; number < kMaxDTypes; ++number) {
    const DTypeTraits traits = TraitsOf(static_cast<DType>(number));
    if (traits.kind != DTypeKind::kUnknown && traits.name == name) return DType{number};
  }
  return DType::kOther;
}

// Kernels ask about dtypes in their inner loops, and CUDA kernels cannot read the host's arrays. So
// the compiler folds the table's columns into integers, and a question costs a shift and a mask.
namespace dtype_columns {

// Bit i is set if dtype number i passes the test.
template <typename Test>
constexpr uint32_t Where(Test test) {
  uint32_t set = 0;
  for (int number = 0; number < kMaxDTypes; ++number) {
    if (test(TraitsOf(static_cast<DType>(number)))) set |= uint32_t{1} << number;
  }
  return set;
}

constexpr uint32_t OfKind(DTypeKind kind) {
  return Where([kind](const DTypeTraits& traits) { return traits.kind == kind; });
}

constexpr uint32_t OfBits(int bits) {
  return Where([bits](const DTypeTraits& traits) { return traits.bits == bits; });
}

// A second word would put a branch into every address, and make some CUDA kernels spill.
inline constexpr int kSizeDigits = 64 / 3;

// Octal digit i is the binary logarithm of the bytes that dtype number i takes.
constexpr uint64_t SizeLogarithms() {
  uint64_t digits = 0;
  for (int number = 0; number < kSizeDigits; ++number) {
    for (int bits = TraitsOf(static_cast<DType>(number)).bits; bits > 8; bits /= 2) {
      digits += uint64_t{1} << 3 * number;
    }
  }
  return digits;
}

inline constexpr uint32_t kFloats = OfKind(DTypeKind::kFloat);
inline constexpr uint32_t kComplex = OfKind(DTypeKind::kComplex);
inline constexpr uint32_t kWide = OfKind(DTypeKind::kDouble) | kComplex;
inline constexpr uint32_t kFp8 = OfKind(DTypeKind::kSmallFloat) & OfBits(8);
inline constexpr uint32_t kIntegers = OfKind(DTypeKind::kSigned) | OfKind(DTypeKind::kUnsigned);
inline constexpr uint32_t kBytes = kIntegers & OfBits(8);
inline constexpr uint32_t kHalfBytes = OfBits(4);
inline constexpr uint32_t kSixBits = OfBits(6);
inline constexpr uint64_t kSizeLogarithms = SizeLogarithms();

static_assert(~OfKind(DTypeKind::kUnknown) >> kSizeDigits == 0, "widen the column of sizes");
static_assert(TraitsOf(DType{kMaxDTypes}).kind == DTypeKind::kUnknown, "widen the columns");
static_assert(~(OfBits(4) | OfBits(6) | OfBits(8) | OfBits(16) | OfBits(32) | OfBits(64) |
                OfBits(128)) == 0,
              "SizeOf and BitsOf know only these widths");

JG_INLINE constexpr bool Has(uint32_t set, DType dtype) {
  return (set >> static_cast<int>(dtype) & 1U) != 0;
}

}  // namespace dtype_columns

// The functions below take only enumerators, so a number from a call must be validated first.

// In bytes. A type of fewer than 8 bits, which no buffer has, counts as one.
JG_INLINE constexpr int64_t SizeOf(DType dtype) {
  return int64_t{1} << (dtype_columns::kSizeLogarithms >> 3 * static_cast<int>(dtype) & 7);
}

JG_INLINE constexpr int BitsOf(DType dtype) {
  if (dtype_columns::Has(dtype_columns::kHalfBytes, dtype)) return 4;
  if (dtype_columns::Has(dtype_columns::kSixBits, dtype)) return 6;
  return 8 * static_cast<int>(SizeOf(dtype));
}

// How many elements fit in a word of 32 bits. Not for those of 6 bits, which share words.
JG_INLINE constexpr int StepsPerWord(DType dtype) {
  if (dtype_columns::Has(dtype_columns::kHalfBytes, dtype)) return 8;
  return 4 / static_cast<int>(SizeOf(dtype));
}

// A unit is the fewest steps of K that fill whole words: three words for elements of 6 bits, and
// one for all others.
JG_INLINE constexpr int StepsPerUnit(DType dtype) {
  return BitsOf(dtype) == 6 ? 16 : StepsPerWord(dtype);
}

JG_INLINE constexpr int WordsPerUnit(DType dtype) { return BitsOf(dtype) == 6 ? 3 : 1; }

// The words that a packed column of so many steps takes.
JG_INLINE constexpr int64_t PackedWords(DType dtype, int64_t steps) {
  return CeilDiv(steps, StepsPerUnit(dtype)) * WordsPerUnit(dtype);
}

// Whether it is float32, bfloat16 or float16.
JG_INLINE constexpr bool IsFloat(DType dtype) {
  return dtype_columns::Has(dtype_columns::kFloats, dtype);
}

// Whether it is float64 or complex.
JG_INLINE constexpr bool IsWide(DType dtype) {
  return dtype_columns::Has(dtype_columns::kWide, dtype);
}

JG_INLINE constexpr bool IsComplex(DType dtype) {
  return dtype_columns::Has(dtype_columns::kComplex, dtype);
}

JG_INLINE constexpr bool IsFp8(DType dtype) {
  return dtype_columns::Has(dtype_columns::kFp8, dtype);
}

JG_INLINE constexpr bool IsInteger(DType dtype) {
  return dtype_columns::Has(dtype_columns::kIntegers, dtype);
}

// Whether it is an integer of 8 bits.
JG_INLINE constexpr bool IsByte(DType dtype) {
  return dtype_columns::Has(dtype_columns::kBytes, dtype);
}

}  // namespace jax_gemm
