// The vendor table of a real GPU.
#include <stdexcept>
#include <string>

#include "cuda/vendor.h"

namespace jax_gemm::cuda {
namespace {

void Check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(error));
  }
}

Vendor MakeVendor() {
  Vendor vendor = LoadLtEntries();
  vendor.current_device = [] {
    int device = 0;
    Check(cudaGetDevice(&device), "cudaGetDevice");
    return device;
  };
  vendor.multiprocessors = [](int device) {
    int count = 0;
    Check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
          "cudaDeviceGetAttribute");
    return count;
  };
  vendor.zero = [](void* data, size_t bytes, cudaStream_t stream) {
    Check(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
  };
  vendor.launch = [](const Kernel& kernel, unsigned blocks, const void* params,
                     cudaStream_t stream) {
    void* arguments[] = {const_cast<void*>(params)};
    Check(cudaLaunchKernel(kernel.entry, dim3(blocks), dim3(kBlockThreads), arguments, 0, stream),
          kernel.name);
  };
  return vendor;
}

}  // namespace

const Vendor& GetVendor() {
  static const Vendor vendor = MakeVendor();
  return vendor;
}

}  // namespace jax_gemm::cuda
