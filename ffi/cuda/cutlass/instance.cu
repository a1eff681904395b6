// One instance of CUTLASS's grouped GEMM, chosen by JG_CUTLASS_LAYOUT and JG_CUTLASS_ROWS.
#include <stdexcept>
#include <string>
#include <type_traits>

// clang-format off: CUTLASS's headers depend on their order.
#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/group_array_problem_shape.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
// clang-format on

#include "cuda/cutlass/instances.h"
#include "cuda/device/element.h"

namespace jax_gemm::cuda {

// Adds the bias and applies our own activation, so that every route agrees on its form.
template <typename T>
struct CutlassActivate {
  using Arguments = Epilogue;

  CUTLASS_DEVICE T operator()(const T& product, const T& bias, const Epilogue& epilogue) const {
    T y = product + bias;
    if (epilogue.activation == Activation::kNone) return y;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < int{T::kElements}; ++i) y[i] = Activations<Math>::Value(epilogue, y[i]);
    return y;
  }
};

namespace {

namespace fusion = cutlass::epilogue::fusion;
using cute::Int;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Bf16 = cutlass::bfloat16_t;

constexpr int kAlignment = 8;
constexpr auto kRounding = cutlass::FloatRoundStyle::round_to_nearest;

template <CutlassLayout kLayout, int kTileRows>
struct Instance {
  static constexpr bool kTall = kTileRows == kCutlassTallRows;
  static constexpr bool kHasEpilogue = kLayout != CutlassLayout::kKmKn;

  // Two warp groups share a tall tile, and two blocks share its b. Short tiles take turns instead,
  // so that one's epilogue hides behind the other's main loop.
  using Tile = cute::Shape<Int<kTileRows>, Int<kCutlassCols>, Int<64>>;
  using Cluster = cute::Shape<Int<kTall ? kCutlassCluster : 1>, Int<1>, Int<1>>;
  using MainSchedule =
      std::conditional_t<kTall, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong>;
  using EpilogueSchedule =
      std::conditional_t<kTall, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
                         cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong>;

  using Fused =
      fusion::Sm90EVT<fusion::Sm90Compute<CutlassActivate, Bf16, float, kRounding>,
                      fusion::Sm90AccFetch, fusion::Sm90RowBroadcast<0, Tile, Bf16*, float>>;
  using Narrowed = fusion::Sm90EVT<
      fusion::Sm90Compute<cutlass::epilogue::thread::Identity, Bf16, float, kRounding>,
      fusion::Sm90AccFetch>;

  using Finish = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, kAlignment,
      Bf16, RowMajor*, kAlignment, EpilogueSchedule,
      std::conditional_t<kHasEpilogue, Fused, Narrowed>>::CollectiveOp;

  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Bf16,
      std::conditional_t<kLayout == CutlassLayout::kKmKn, ColumnMajor, RowMajor>*, kAlignment, Bf16,
      std::conditional_t<kLayout == CutlassLayout::kMkNk, ColumnMajor, RowMajor>*, kAlignment,
      float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int{
          sizeof(typename Finish::SharedStorage)}>,
      MainSchedule>::CollectiveOp;

  using Shapes = cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<Shapes, MainLoop, Finish>>;
};

// Points one of CUTLASS's arrays at one of the table's, whose elements have the same bytes.
template <typename To, typename From>
void Alias(To*& to, From* from) {
  static_assert(sizeof(To) == sizeof(From) && alignof(To) == alignof(From));
  to = static_cast<To*>(static_cast<void*>(from));
}

void Check(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) {
    throw std::runtime_error(std::string("CUTLASS failed: ") + cutlassGetStatusString(status));
  }
}

}  // namespace

template <CutlassLayout kLayout, int kTileRows>
void RunCutlassInstance(const CutlassCall& call, cudaStream_t stream) {
  using Types = Instance<kLayout, kTileRows>;
  using Gemm = typename Types::Gemm;
  typename Gemm::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape.num_groups = call.groups;
  Alias(arguments.problem_shape.problem_shapes, call.table.shapes);
  Alias(arguments.mainloop.ptr_A, call.table.a);
  Alias(arguments.mainloop.dA, call.table.a_strides);
  Alias(arguments.mainloop.ptr_B, call.table.b);
  Alias(arguments.mainloop.dB, call.table.b_strides);
  Alias(arguments.epilogue.ptr_D, call.table.out);
  Alias(arguments.epilogue.dD, call.table.out_strides);
  if constexpr (Types::kHasEpilogue) {
    if (call.has_bias) Alias(arguments.epilogue.thread.op_1.ptr_row, call.table.bias);
    arguments.epilogue.thread.op_2 = call.epilogue;
  }
  arguments.hw_info.device_id = call.device;
  arguments.hw_info.sm_count = call.sm_count;
  if (Gemm::get_workspace_size(arguments) > size_t{kCutlassScratchBytes}) {
    Check(cutlass::Status::kErrorWorkspaceNull);
  }
  Check(Gemm::can_implement(arguments));
  Check(Gemm().run(arguments, call.scratch, stream));
}

template void RunCutlassInstance<CutlassLayout::JG_CUTLASS_LAYOUT, JG_CUTLASS_ROWS>(
    const CutlassCall&, cudaStream_t);

}  // namespace jax_gemm::cuda
