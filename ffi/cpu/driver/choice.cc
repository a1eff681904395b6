#include "cpu/driver/choice.h"

namespace jax_gemm::cpu {
namespace {

constexpr int64_t kMinPairedDepth = 32;  // Below it, pairing bfloat16 costs more than it saves.
constexpr int64_t kTinyOperand = 1024;   // Packing this many elements costs next to nothing.
constexpr int64_t kMaxFewCols = 4;
constexpr int64_t kMinSideAsRows = 256;

// Weights of at least this N and K are read in place by up to so many rows.
constexpr int64_t kMinVastSide = 2048;
constexpr int64_t kMaxVastRows = 16;

// Every six rows decode a packed b anew. The more that costs, the fewer rows it takes until
// decoding it once into a block is cheaper.
int64_t MaxPackedRows(const Problem& problem, const Arithmetic& arithmetic) {
  const DType element = problem.formats.b.element;
  if (IsFp8(element)) return 6;
  if (problem.dequantizes_b()) return 12;
  return SizeOf(element) == 2 ? 16 : arithmetic.max_packed_rows;
}

// Whether the operand in the slot `streamed` is best read in place. `rows` is the other operand's
// own axis, and `cols` is the streamed one's.
bool SuitsFewRows(const Problem& problem, const Arithmetic& arithmetic, const Axis& rows,
                  const Axis& cols, Slot streamed, int64_t max_rows = kMaxFewRows) {
  if (problem.outer_k.rank > 0 || problem.k.size == 0 || problem.sums_operand()) return false;
  const OperandFormat& b = problem.formats.b;
  if (b.is_transposed || problem.index.Serves(kB)) return false;
  if (b.is_packed()) {
    // The kernels multiply a word's padding by 0, and with a zero point that can decode to
    // infinity.
    const bool pads = problem.k.size % StepsPerUnit(b.element) != 0;
    if (problem.dequantizes_b() && (pads || (b.has_blocks() && b.block < kMinFewRowsBlock)))
      return false;
    return arithmetic.multiply_packed_rows != nullptr &&
           rows.size <= MaxPackedRows(problem, arithmetic);
  }
  if (arithmetic.multiply_few_rows == nullptr) return false;
  // Of the quantised forms, that kernel reads only int8 that is scaled afterwards.
  if (problem.is_encoded() && (b.element != DType::kS8 || problem.dequantizes_b())) return false;
  const bool is_kn = cols.stride[streamed] == 1;
  const bool is_nk = problem.k.stride[streamed] == 1;
  if (!is_kn && !(is_nk && arithmetic.few_rows_take_nk)) return false;
  const int64_t elements = cols.size * problem.k.size;
  if (elements <= kTinyOperand) return rows.size <= kMaxFewRows / 2;
  // Packing a block of a wide [K,N] takes a short run from each of very many pages.
  const bool is_vast = is_kn && cols.size >= kMinVastSide && problem.k.size >= kMinVastSide;
  return rows.size <= (is_vast ? Max(max_rows, kMaxVastRows) : max_rows);
}

// As A, float32 weights in [N,K] are read in place, and only the rows have to be transposed. Those
// must fill most of one register tile, and K must be deep enough to pay for the strided result.
bool SuitsWeightsAsRows(const Problem& problem, const Arithmetic& arithmetic) {
  const bool fills_a_tile = problem.m.size > kMaxFewRows && problem.m.size <= kPanel &&
                            arithmetic.register_cols <= kPanel;
  return fills_a_tile && problem.formats.b.element == DType::kF32 && problem.k.stride[kB] == 1 &&
         problem.outer_k.rank == 0 && Min(problem.n.size, problem.k.size) >= kMinSideAsRows &&
         CanTranspose(problem);
}

}  // namespace

const Arithmetic& ChooseArithmetic(const Problem& problem, Path path, const Kernels& kernels) {
  const OperandFormat& a = problem.formats.a;
  const OperandFormat& b = problem.formats.b;
  if (problem.has_integer_blocks()) return *kernels.byte_blocks;
  if (problem.is_integer()) {
    const bool suits_bytes = b.element == DType::kS8 && !b.has_zero_point;
    return suits_bytes && kernels.bytes != nullptr ? *kernels.bytes : *kernels.int16_pairs;
  }
  if (a.element == DType::kF64) return *kernels.doubles;
  if (a.element == DType::kC64) return *kernels.complex_floats;
  if (a.element == DType::kC128) return *kernels.complex_doubles;
  const bool suits_pairs = kernels.bf16_pairs != nullptr && a.element == DType::kBF16 &&
                           b.element == DType::kBF16 && !b.is_transposed &&
                           path == Path::kBlocked && problem.depth() >= kMinPairedDepth;
  return suits_pairs ? *kernels.bf16_pairs : *kernels.floats;
}

Path ChoosePath(Problem& problem, const Kernels& kernels) {
  const Arithmetic& arithmetic = ChooseArithmetic(problem, Path::kFewRows, kernels);
  // Where the few-row kernel reads only [K,N], a b in [N,K] is better taken as A, whose contiguous
  // rows the micro-kernel reads in place.
  const bool reads_only_kn =
      !arithmetic.few_rows_take_nk && arithmetic.multiply_few_rows != nullptr;
  if (reads_only_kn && problem.m.size <= kMaxFewCols && problem.m.size < problem.n.size &&
      problem.k.stride[kB] == 1 && CanTranspose(problem)) {
    Transpose(problem);
  }
  if (problem.n.size <= kMaxFewCols && problem.n.size < problem.m.size && CanTranspose(problem) &&
      SuitsFewRows(problem, arithmetic, problem.n, problem.m, kA)) {
    Transpose(problem);
  }
  if (SuitsWeightsAsRows(problem, arithmetic)) {
    Transpose(problem);
    return Path::kBlocked;
  }
  return SuitsFewRows(problem, arithmetic, problem.m, problem.n, kB) ? Path::kFewRows
                                                                     : Path::kBlocked;
}

Path ChooseGroupPath(const Problem& group, const Kernels& kernels, int64_t max_few_rows) {
  const Arithmetic& arithmetic = ChooseArithmetic(group, Path::kFewRows, kernels);
  return SuitsFewRows(group, arithmetic, group.m, group.n, kB, max_few_rows) ? Path::kFewRows
                                                                             : Path::kBlocked;
}

}  // namespace jax_gemm::cpu
