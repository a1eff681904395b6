#include "cuda/kernels/recipe.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "cuda/kernels/launch.h"

namespace jax_gemm::cuda {

void LoadQuantizingKernels() {
  // Never destroyed, since XLA's threads may outlive static objects.
  static auto& devices = *new std::set<int>;
  static std::mutex mutex;
  const Vendor& vendor = GetVendor();
  const int device = vendor.current_device();
  std::unique_lock lock(mutex);
  if (devices.contains(device)) return;
  // Loading may wait for the device, so it holds up no other device's thread.
  lock.unlock();
  vendor.aside([&](cudaStream_t /*stream*/) {
    QuantizeParams params{};
    for (const bool transposes : {false, true}) {
      params.quantization.transposes = transposes;
      vendor.load(KernelFor(params));
    }
    vendor.load(KernelFor(FinishScalesParams{}));
  });
  lock.lock();
  devices.insert(device);
}

void Quantize(const Quantization& quantization, Stream stream) {
  const Quantization& q = quantization;
  QuantizeParams params{};
  params.quantization = q;
  params.groups.ragged = Ragged::kM;
  params.groups.m.size = q.rows;
  params.groups.groups = {
      .axis = {.size = q.groups, .stride = {}}, .sizes = q.sizes, .start = q.start};
  if (q.block == 0 && q.scale_count() > 0) {
    stream.Zero(q.scales, q.scale_count() * sizeof(float));
    params.only_measures = true;
    Launch(params, stream);
    Launch(FinishScalesParams{q}, stream);
    params.only_measures = false;
  }
  // Some versions of XLA fail on a captured call that enqueues nothing.
  stream.Launch(KernelFor(params), std::clamp<int64_t>(params.items(), 1, 1 << 20), params);
}

}  // namespace jax_gemm::cuda
