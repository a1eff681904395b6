// The vendor table of a real GPU.
#include <stdexcept>
#include <string>

#include "cuda/sm90/instances.h"
#include "cuda/vendor.h"

namespace jax_gemm::cuda {
namespace {

void Check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(error));
  }
}

int Attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

#if JAX_GEMM_CUTLASS
void RunSm90(const Sm90Call& call, cudaStream_t stream) {
  using enum Sm90Layout;
  const bool tall = call.tile_rows == kSm90TallRows;
  if (call.layout == kKmKn) {
    RunSm90Instance<kKmKn, kSm90TallRows>(call, stream);
  } else if (call.layout == kMkKn) {
    (tall ? RunSm90Instance<kMkKn, kSm90TallRows> : RunSm90Instance<kMkKn, kSm90ShortRows>)(call,
                                                                                            stream);
  } else {
    (tall ? RunSm90Instance<kMkNk, kSm90TallRows> : RunSm90Instance<kMkNk, kSm90ShortRows>)(call,
                                                                                            stream);
  }
}
#endif

Vendor MakeVendor() {
  Vendor vendor = LoadLtEntries();
  vendor.current_device = [] {
    int device = 0;
    Check(cudaGetDevice(&device), "cudaGetDevice");
    return device;
  };
  vendor.multiprocessors = [](int device) {
    return Attribute(cudaDevAttrMultiProcessorCount, device);
  };
  vendor.capability = [](int device) {
    return 10 * Attribute(cudaDevAttrComputeCapabilityMajor, device) +
           Attribute(cudaDevAttrComputeCapabilityMinor, device);
  };
  vendor.compiled_for = [](const Kernel& kernel) {
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, kernel.entry), kernel.name);
    return attributes.ptxVersion;
  };
  vendor.zero = [](void* data, size_t bytes, cudaStream_t stream) {
    Check(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
  };
  vendor.launch = [](const Kernel& kernel, unsigned blocks, const void* params,
                     cudaStream_t stream) {
    if (kernel.shared_bytes > 0) {
      Check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 kernel.shared_bytes),
            kernel.name);
    }
    void* arguments[] = {const_cast<void*>(params)};
    Check(cudaLaunchKernel(kernel.entry, dim3(blocks), dim3(kBlockThreads), arguments,
                           kernel.shared_bytes, stream),
          kernel.name);
  };
#if JAX_GEMM_CUTLASS
  vendor.grouped_sm90 = &RunSm90;
#endif
  return vendor;
}

}  // namespace

bool HasSm90Instances() { return JAX_GEMM_CUTLASS; }

const Vendor& GetVendor() {
  static const Vendor vendor = MakeVendor();
  return vendor;
}

}  // namespace jax_gemm::cuda
