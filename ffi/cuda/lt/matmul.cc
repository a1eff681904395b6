// Runs one product on cuBLASLt. Asking its heuristic for an algorithm costs far more than a launch,
// so the answer is cached as a plan, under a key with everything that the heuristic looks at. A
// refusal is cached too. Algorithms that NVIDIA lists as wrong are passed over, and with autotuning
// the remaining ones are timed.
#include "cuda/lt/matmul.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/lt/descriptors.h"

namespace jax_gemm::cuda {
namespace {

constexpr size_t kMaxPlans = 4096;
constexpr int kCandidates = 8;
constexpr int kTimedRuns = 3;

// All that the heuristic looks at.
struct PlanKey {
  LtProblem problem;
  std::array<uint32_t, 8> alignments;  // In the order of LtPointers.
  uint64_t workspace_bytes;
  int device;

  auto operator<=>(const PlanKey&) const = default;
};

struct LtPlan {
  cublasLtHandle_t handle;
  Owned<cublasLtMatrixLayout_t> a;
  Owned<cublasLtMatrixLayout_t> b;
  Owned<cublasLtMatrixLayout_t> c;
  Owned<cublasLtMatrixLayout_t> d;
  std::optional<cublasLtMatmulAlgo_t> algorithm;  // A refusal is remembered too.
};

// One call, with all that may differ between two calls that share a plan.
struct Request {
  PlanKey key;
  Owned<cublasLtMatmulDesc_t> desc;
  LtPointers pointers;
  std::span<std::byte> workspace;
  cudaStream_t stream;

  cublasStatus_t Run(const LtPlan& plan, const cublasLtMatmulAlgo_t& algorithm, void* d) const {
    const LtProblem& problem = key.problem;
    return GetVendor().matmul(
        plan.handle, desc.get(), Constant(problem, true), pointers.a, plan.a.get(), pointers.b,
        plan.b.get(), Constant(problem, problem.adds_c), problem.adds_c ? pointers.c : d,
        plan.c.get(), d, plan.d.get(), &algorithm, workspace.empty() ? nullptr : workspace.data(),
        workspace.size(), stream);
  }
};

uint32_t Alignment(const void* pointer) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | kWorkspaceAlignment;
  return static_cast<uint32_t>(bits & (~bits + 1));
}

int64_t ElementBytes(cudaDataType_t type) {
  if (type == CUDA_C_64F) return 16;
  if (type == CUDA_R_64F || type == CUDA_C_32F) return 8;
  if (type == CUDA_R_32F || type == CUDA_R_32I) return 4;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 1;
}

// The faults in NVIDIA's release notes, which docs/cuda.md lists.
bool IsKnownWrong(const cublasLtMatmulAlgo_t& algorithm, const PlanKey& key) {
  const Vendor& lt = GetVendor();
  const LtProblem& problem = key.problem;
  const auto is_from = [&](size_t first, size_t fixed) {
    return lt.version() >= first && lt.version() < fixed;
  };
  if (problem.a.type == CUDA_R_8I && is_from(130000, 130002)) return true;
  const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
    int32_t value = 0;
    size_t written = 0;
    Check(lt.algo_get(&algorithm, attribute, &value, sizeof value, &written), "read an algorithm");
    return value;
  };
  if (!is_from(120603, 130800) || get(CUBLASLT_ALGO_CONFIG_ID) != 66) return false;
  const int32_t splits = get(CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  const int64_t k = problem.a.transposed ? problem.a.rows : problem.a.cols;
  const auto is_wide = [](const LtMatrix& x) { return x.ld * ElementBytes(x.type) > INT32_MAX; };
  const bool has_wide =
      std::ranges::any_of(std::array{problem.a, problem.b, problem.c, problem.d}, is_wide);
  const int major = lt.capability(key.device) / 10;
  return (splits > 1 && k % splits != 0) ||
         (is_from(120603, 130300) && (has_wide || major == 10 || major == 11));
}

// The products go to scratch, because d may be c. Without room for that, the first algorithm stays.
cublasLtMatmulAlgo_t Fastest(const Request& request, const LtPlan& plan,
                             std::span<const cublasLtMatmulAlgo_t> algorithms) {
  const Vendor& vendor = GetVendor();
  const LtProblem& problem = request.key.problem;
  const LtMatrix& d = problem.d;
  const int64_t elements = (problem.batch - 1) * d.batch_stride + (d.cols - 1) * d.ld + d.rows;
  const auto release = [&](void* data) { vendor.release(data, request.stream); };
  const std::unique_ptr<void, decltype(release)> scratch(
      vendor.allocate(elements * ElementBytes(d.type), request.stream), release);
  if (scratch == nullptr) return algorithms.front();
  std::vector<float> times;
  for (const cublasLtMatmulAlgo_t& algorithm : algorithms) {
    const auto run = [&] { return request.Run(plan, algorithm, scratch.get()); };
    // The first run also loads the kernel.
    float& least = times.emplace_back(INFINITY);
    if (run() != CUBLAS_STATUS_SUCCESS) continue;
    for (int i = 0; i < kTimedRuns; ++i) {
      least = std::min(least, vendor.time([&] { Check(run(), "multiply"); }, request.stream));
    }
  }
  return algorithms[std::ranges::min_element(times) - times.begin()];
}

LtPlan MakePlan(const Request& request, cublasLtHandle_t handle) {
  const Vendor& lt = GetVendor();
  const PlanKey& key = request.key;
  const LtProblem& problem = key.problem;
  LtPlan plan{handle,
              MakeLayout(problem.a, problem.batch),
              MakeLayout(problem.b, problem.batch),
              MakeLayout(problem.c, problem.batch),
              MakeLayout(problem.d, problem.batch),
              std::nullopt};

  cublasLtMatmulPreference_t raw = nullptr;
  Check(lt.preference_create(&raw), "make a preference");
  const Owned<cublasLtMatmulPreference_t> preference(raw, lt.preference_destroy);
  const auto set = lt.preference_set;
  SetAttribute<uint64_t>(set, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                         key.workspace_bytes);
  // The other schemes keep the partial sums of a split K in the output's type.
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                         key.alignments[0]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         key.alignments[1]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                         key.alignments[2]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                         key.alignments[3]);

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates{};
  int count = 0;
  const cublasStatus_t status =
      lt.heuristic(handle, request.desc.get(), plan.a.get(), plan.b.get(), plan.c.get(),
                   plan.d.get(), preference.get(), kCandidates, candidates.data(), &count);
  // An epilogue or an 8-bit type that the library or the GPU lacks can show in other ways too.
  const bool is_optional = problem.epilogue != CUBLASLT_EPILOGUE_DEFAULT ||
                           problem.a.type == CUDA_R_8I || problem.a.type == CUDA_R_8F_E4M3 ||
                           problem.a.type == CUDA_R_8F_E5M2;
  if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
      (is_optional &&
       (status == CUBLAS_STATUS_INVALID_VALUE || status == CUBLAS_STATUS_ARCH_MISMATCH))) {
    return plan;
  }
  Check(status, "find an algorithm");
  std::vector<cublasLtMatmulAlgo_t> usable;
  for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates).first(count)) {
    if (candidate.state == CUBLAS_STATUS_SUCCESS &&
        candidate.workspaceSize <= key.workspace_bytes && !IsKnownWrong(candidate.algo, key)) {
      usable.push_back(candidate.algo);
    }
  }
  if (usable.empty()) return plan;
  plan.algorithm =
      problem.autotune && usable.size() > 1 ? Fastest(request, plan, usable) : usable.front();
  return plan;
}

// Handles and plans are made outside the lock. That may wait for this device's kernels, which may
// be in a collective with a device whose thread needs the lock.
class PlanCache {
 public:
  std::shared_ptr<const LtPlan> Get(Request& request) {
    PlanKey& key = request.key;
    std::unique_lock lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (key.problem.autotune && GetVendor().is_capturing(request.stream)) {
      lock.unlock();
      key.problem.autotune = false;
      return Get(request);
    }
    Device& device = devices_[key.device];
    lock.unlock();
    std::call_once(device.started, [&] { Check(GetVendor().create(&device.handle), "start"); });
    auto plan = std::make_shared<const LtPlan>(MakePlan(request, device.handle));

    lock.lock();
    const auto [entry, is_new] = plans_.emplace(key, plan);
    std::deque<Plans::iterator>& by_age = by_age_[key.problem.autotune];
    if (is_new) by_age.push_back(entry);
    plan = entry->second;
    if (by_age.size() > kMaxPlans) {
      plans_.erase(by_age.front());
      by_age.pop_front();
    }
    return plan;
  }

  size_t Size() {
    const std::scoped_lock lock(mutex_);
    return plans_.size();
  }

  void Clear() {
    const std::scoped_lock lock(mutex_);
    by_age_ = {};
    plans_.clear();
  }

 private:
  using Plans = std::map<PlanKey, std::shared_ptr<const LtPlan>>;

  struct Device {
    std::once_flag started;
    cublasLtHandle_t handle = nullptr;
  };

  std::mutex mutex_;
  Plans plans_;
  std::array<std::deque<Plans::iterator>, 2> by_age_;  // Other plans never displace tuned ones.
  std::map<int, Device> devices_;
};

PlanCache& Cache() {
  // Never destroyed: at exit cuBLASLt may already be gone.
  static PlanCache& cache = *new PlanCache;
  return cache;
}

Request MakeRequest(LtProblem problem, const LtPointers& pointers, std::span<std::byte> workspace,
                    cudaStream_t stream) {
  const Vendor& lt = GetVendor();
  const int device = lt.current_device();
  // cuBLAS may reject a target above the device's own count, and a hint must not become an error.
  if (problem.sm_count > 0 && problem.sm_count >= lt.multiprocessors(device)) problem.sm_count = 0;
  const auto of_scale = [](const void* scale) { return scale == nullptr ? 0 : Alignment(scale); };
  const PlanKey key{problem,
                    {Alignment(pointers.a), Alignment(pointers.b),
                     Alignment(problem.adds_c ? pointers.c : pointers.d), Alignment(pointers.d),
                     Alignment(pointers.bias), Alignment(pointers.aux), of_scale(pointers.a_scale),
                     of_scale(pointers.b_scale)},
                    workspace.size(),
                    device};
  return {key, MakeDescriptor(problem, pointers), pointers, workspace, stream};
}

}  // namespace

bool LtMatmul(const LtProblem& problem, const LtPointers& pointers, std::span<std::byte> workspace,
              cudaStream_t stream) {
  Request request = MakeRequest(problem, pointers, workspace, stream);
  const std::shared_ptr<const LtPlan> plan = Cache().Get(request);
  if (!plan->algorithm) return false;
  const cublasStatus_t status = request.Run(*plan, *plan->algorithm, pointers.d);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  Check(status, "multiply");
  return true;
}

bool LtAccepts(const LtProblem& problem, const LtPointers& pointers, std::span<std::byte> workspace,
               cudaStream_t stream) {
  Request request = MakeRequest(problem, pointers, workspace, stream);
  return Cache().Get(request)->algorithm.has_value();
}

size_t CachedPlans() { return Cache().Size(); }

void ClearPlans() { Cache().Clear(); }

}  // namespace jax_gemm::cuda
