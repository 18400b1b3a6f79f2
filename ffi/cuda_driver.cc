// The Driver for NVIDIA GPUs. It acts on the context that XLA made current on the calling thread.
#include "cuda_api.h"
#include "driver.h"
#include "error.h"
#include "shared_library.h"

namespace jax_fused {
namespace {

SharedLibrary OpenLibrary() {
  void* handle = dlopen("libcuda.so.1", RTLD_NOW);
  if (!handle) {
    throw Error(Error::kIncompatible, "cannot load the CUDA driver (", dlerror(),
                "). Install NVIDIA's driver.");
  }
  return {handle, "the CUDA driver", "Update it to CUDA 12 or later."};
}

class Cuda final : public Driver {
 public:
  Cuda() { Call(cuDriverGetVersion, &version_); }

  // The stream would give the context too, but asking it is unsafe during graph capture.
  uintptr_t ContextOf(void*) override {
    void* context = nullptr;
    Call(cuCtxGetCurrent, &context);
    if (!context) throw Error(Error::kDriver, "no CUDA context is current on this thread");
    return reinterpret_cast<uintptr_t>(context);
  }

  void EncodeTensorMap(const TensorMap& map, void* data, EncodedTensorMap* encoded) override {
    constexpr uint32_t kEveryElement[kMaxTensorRank] = {1, 1, 1, 1, 1};
    Call(cuTensorMapEncodeTiled, encoded, static_cast<int>(map.element_type), map.rank, data,
         map.sizes, map.byte_strides + 1, map.box, kEveryElement, cuda::kInterleaveNone,
         static_cast<int>(map.swizzle), cuda::kL2Promotion128Bytes, cuda::kFillWithZeros);
    // Drivers up to 13.1 set a flag that is wrong for small tensors. Triton clears it likewise.
    if (version_ <= 13010 && map.span_bytes < 128 * 1024) encoded->words[1] &= ~(uint64_t{1} << 21);
  }

  void Launch(void* function, LaunchShape shape, void* stream, void** parameters) override {
    if (shape.attributes.any()) return LaunchWithAttributes(function, shape, stream, parameters);
    Call(cuLaunchKernel, function, shape.ctas[0], shape.ctas[1], shape.ctas[2], shape.threads, 1u,
         1u, shape.shared_bytes, stream, parameters, nullptr);
  }

  // A thread that is capturing may allocate only in the relaxed mode.
  void* Allocate(uint64_t bytes, void*) override {
    int mode = cuda::kCaptureModeRelaxed;
    uint64_t address = 0;
    Call(cuThreadExchangeStreamCaptureMode, &mode);
    const int status = cuMemAlloc_v2.call(&address, bytes);
    Call(cuThreadExchangeStreamCaptureMode, &mode);
    Check(cuMemAlloc_v2.name, status);
    return reinterpret_cast<void*>(address);
  }

  void Copy(void* to, void* from, uint64_t bytes, void* stream) override {
    Call(cuMemcpyDtoDAsync_v2, reinterpret_cast<uint64_t>(to), reinterpret_cast<uint64_t>(from),
         bytes, stream);
  }

  void* CapturingGraph(void* stream) override {
    int status = 0;
    void* graph = nullptr;
    Call(cuStreamGetCaptureInfo_v2, stream, &status, nullptr, &graph, nullptr, nullptr);
    return status == cuda::kCaptureStatusActive ? graph : nullptr;
  }

  void OnGraphDestroyed(void* graph, void (*callback)(void*), void* data) override {
    void* object = nullptr;
    Call(cuUserObjectCreate, &object, data, callback, 1u, cuda::kNoDestructorSync);
    Call(cuGraphRetainUserObject, graph, object, 1u, cuda::kMoveReference);
  }

  int DeviceOf(void*) override {
    int device = 0;
    Call(cuCtxGetDevice, &device);
    return device;
  }

  DeviceInfo Describe(int device) override {
    auto attribute = [&](int which) {
      int value = 0;
      Call(cuDeviceGetAttribute, &value, which, device);
      return static_cast<uint32_t>(value);
    };
    DeviceInfo info;
    info.platform = "cuda";
    info.architecture = "sm_" + std::to_string(attribute(cuda::kComputeCapabilityMajor) * 10 +
                                               attribute(cuda::kComputeCapabilityMinor));
    info.driver_major = static_cast<uint32_t>(version_ / 1000);
    info.driver_minor = static_cast<uint32_t>(version_ % 1000 / 10);
    info.warp_size = attribute(cuda::kWarpSize);
    info.max_shared_bytes = attribute(cuda::kMaxSharedMemoryPerBlockOptIn);
    info.sms = attribute(cuda::kMultiprocessorCount);
    return info;
  }

  void* LoadFunction(const std::string& image, const std::string& name, uint32_t shared_bytes,
                     void*) override {
    void* module = nullptr;
    Call(cuModuleLoadData, &module, image.data());
    try {
      void* function = nullptr;
      Call(cuModuleGetFunction, &function, module, name.c_str());
      Call(cuFuncSetAttribute, function, cuda::kMaxDynamicSharedSizeBytes,
           static_cast<int>(shared_bytes));
      return function;
    } catch (const Error&) {
      cuModuleUnload.call(module);  // The first error is the one to report.
      throw;
    }
  }

 private:
  void LaunchWithAttributes(void* function, LaunchShape shape, void* stream, void** parameters) {
    cuda::LaunchAttribute list[4];
    unsigned count = 0;
    if (shape.attributes.cluster != 1) {
      list[count++] = {cuda::kClusterDimension, {shape.attributes.cluster, 1, 1}};
      list[count++] = {cuda::kClusterSchedulingPolicy, {cuda::kSpread}};
    }
    if (shape.attributes.is_cooperative) list[count++] = {cuda::kCooperative, {1}};
    if (shape.attributes.uses_pdl) list[count++] = {cuda::kProgrammaticSerialization, {1}};
    const cuda::LaunchConfig config{{shape.ctas[0], shape.ctas[1], shape.ctas[2]},
                                    {shape.threads, 1, 1},
                                    shape.shared_bytes,
                                    stream,
                                    list,
                                    count};
    Call(cuLaunchKernelEx, &config, function, parameters, nullptr);
  }

  template <typename Signature, typename... Arguments>
  void Call(const Function<Signature>& function, Arguments... arguments) const {
    Check(function.name, function.call(arguments...));
  }

  void Check(const char* function, int status) const {
    if (status == 0) return;
    const char *name = nullptr, *text = nullptr;
    cuGetErrorName.call(status, &name);
    cuGetErrorString.call(status, &text);
    throw DriverError(function, status, name, text);
  }

  const SharedLibrary library_ = OpenLibrary();
  JAX_FUSED_CUDA_FUNCTIONS(JAX_FUSED_FUNCTION_MEMBER)
  int version_ = 0;
};

}  // namespace

Driver& CudaDriver() {
  static Driver* const driver = new Cuda;
  return *driver;
}

}  // namespace jax_fused
