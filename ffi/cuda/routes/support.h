// What a route declares that it can do.
//
// A route is offered a problem only if it names everything that the problem needs. So a new form,
// step, dtype or packing is declined by every route until someone adds it to that route's
// declaration.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/problem.h"

namespace jax_gemm::cuda {

// A set of enumerators, whose values must be below 64.
template <typename Enum>
class Set {
 public:
  constexpr Set() = default;
  constexpr Set(std::initializer_list<Enum> members) {
    for (const Enum member : members) bits_ |= uint64_t{1} << static_cast<int>(member);
  }

  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool Includes(Set other) const { return (other.bits_ & ~bits_) == 0; }
  constexpr bool Has(Enum member) const { return Includes({member}); }

  constexpr Set With(Set other) const {
    other.bits_ |= bits_;
    return other;
  }

  constexpr Set Without(Set other) const {
    other.bits_ = bits_ & ~other.bits_;
    return other;
  }

 private:
  uint64_t bits_ = 0;
};

// An encoded product is one whose b is quantised or packed.
enum class Form : uint8_t {
  kDense,
  kRaggedM,
  kRaggedK,
  kEncodedDense,
  kEncodedRaggedM,
  kEncodedRaggedK,
  kTransposedB,  // Dense or grouped, with OperandFormat::is_transposed.
  kFp8Blocks,    // Dense or grouped, with Problem::has_fp8_blocks().
  kIndexed,      // Ragged M or K, with a LineIndex.
};

// The OperandFormats that a route takes for one tensor. By default, it takes only plain arrays.
struct FormatSet {
  Set<DType> elements;
  Set<Packing> packings = {Packing::kNone};
  Set<Scaling> scalings = {Scaling::kNone};
  Set<DType> scale_types = {DType::kF32};  // They cover the offsets too.
  bool takes_zero_points = false;
  Set<DType> zero_point_types = {DType::kS32};
  bool takes_offsets = false;
  bool takes_blocks = false;
  bool takes_partial_blocks = false;
  bool takes_outer_blocks = false;
};

// A range of compute capabilities, in which 90 stands for sm_90.
struct Architectures {
  int first = 0;
  int last = INT32_MAX;

  constexpr bool Contains(int capability) const {
    return first <= capability && capability <= last;
  }
  constexpr bool operator==(const Architectures&) const = default;
};

inline constexpr Architectures kEveryGpu;

struct Support {
  Set<Form> forms;
  Set<EpilogueStep> steps;
  FormatSet a;  // Its elements also cover the floats of an a that is still to be quantised.
  FormatSet b;
  FormatSet out;  // Its elements also cover the other tensors of the epilogue, such as the bias.
};

// These are lists and not questions to the dtype table, so that a new dtype joins none by itself.
inline constexpr Set<DType> kHalfTypes = {DType::kBF16, DType::kF16};
inline constexpr Set<DType> kFloatTypes = kHalfTypes.With({DType::kF32});
inline constexpr Set<DType> kWideTypes = {DType::kF64, DType::kC64, DType::kC128};
inline constexpr Set<DType> kFp8Types = {DType::kE4M3, DType::kE5M2};
inline constexpr Set<DType> kByteTypes = {DType::kS8, DType::kU8};

// An operand of a training recipe.
inline constexpr FormatSet kScaledFp8 = {
    .elements = kFp8Types, .scalings = {Scaling::kGiven}, .takes_blocks = true};

Set<EpilogueStep> StepsOf(const Problem& problem);

// Whether `support` names the problem's form and all three of its formats. It leaves the steps
// aside, since several routes may share those.
bool TakesOperands(const Support& support, const Problem& problem);

}  // namespace jax_gemm::cuda
