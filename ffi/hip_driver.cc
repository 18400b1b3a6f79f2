// The Driver for AMD GPUs. It has run against a stand-in library only, never on hardware.
#include <cstring>

#include "driver.h"
#include "error.h"
#include "hip_api.h"
#include "shared_library.h"

namespace jax_fused {
namespace {

// Only the copy that JAX's plugin loaded will do: a second one would not know XLA's streams.
SharedLibrary OpenLibrary() {
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6"}) {
    if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) {
      return {handle, "the HIP runtime", "Update it to ROCm 6 or later."};
    }
  }
  throw Error(Error::kIncompatible,
              "JAX has loaded neither libamdhip64.so.7 nor libamdhip64.so.6. "
              "Use JAX's plugin for ROCm 6 or 7, or upgrade jax_fused.");
}

class Hip final : public Driver {
 public:
  Hip() { Call(hipRuntimeGetVersion, &version_); }

  uintptr_t ContextOf(void* stream) override { return static_cast<uintptr_t>(DeviceOf(stream)); }

  void EncodeTensorMap(const TensorMap&, void*, EncodedTensorMap*) override {
    throw Error(Error::kBadCall, "it has a TMA descriptor, which only NVIDIA GPUs take");
  }

  void Launch(void* function, LaunchShape shape, void* stream, void** parameters) override {
    const OnDevice scope(*this, DeviceOf(stream));
    Call(hipModuleLaunchKernel, function, shape.ctas[0], shape.ctas[1], shape.ctas[2],
         shape.threads, 1u, 1u, shape.shared_bytes, stream, parameters, nullptr);
  }

  // A thread that is capturing may allocate only in the relaxed mode.
  void* Allocate(uint64_t bytes, void* stream) override {
    const OnDevice scope(*this, DeviceOf(stream));
    int mode = hip::kCaptureModeRelaxed;
    void* data = nullptr;
    Call(hipThreadExchangeStreamCaptureMode, &mode);
    const int status = hipMalloc.call(&data, bytes);
    Call(hipThreadExchangeStreamCaptureMode, &mode);
    Check(hipMalloc.name, status);
    return data;
  }

  void Copy(void* to, void* from, uint64_t bytes, void* stream) override {
    const OnDevice scope(*this, DeviceOf(stream));
    Call(hipMemcpyDtoDAsync, to, from, bytes, stream);
  }

  void* CapturingGraph(void* stream) override {
    int status = 0;
    void* graph = nullptr;
    Call(hipStreamGetCaptureInfo_v2, stream, &status, nullptr, &graph, nullptr, nullptr);
    return status == hip::kCaptureStatusActive ? graph : nullptr;
  }

  void OnGraphDestroyed(void* graph, void (*callback)(void*), void* data) override {
    void* object = nullptr;
    Call(hipUserObjectCreate, &object, data, callback, 1u, hip::kNoDestructorSync);
    Call(hipGraphRetainUserObject, graph, object, 1u, hip::kMoveReference);
  }

  int DeviceOf(void* stream) override {
    int device = hipGetStreamDeviceId.call(stream);
    if (device < 0) throw Error(Error::kDriver, "the HIP runtime does not know XLA's stream");
    return device;
  }

  DeviceInfo Describe(int device) override {
    auto attribute = [&](int which) {
      int value = 0;
      Call(hipDeviceGetAttribute, &value, which, device);
      return static_cast<uint32_t>(value);
    };
    hip::Properties properties = {};
    Call(hipGetDevicePropertiesR0600, &properties, device);
    const std::string name(properties.architecture,
                           strnlen(properties.architecture, sizeof properties.architecture));
    DeviceInfo info;
    info.platform = "rocm";
    // Triton's binaries run with either setting of the features that follow the name.
    info.architecture = name.substr(0, name.find(':'));
    info.driver_major = static_cast<uint32_t>(version_ / 10'000'000);
    info.driver_minor = static_cast<uint32_t>(version_ / 100'000 % 100);
    info.warp_size = attribute(hip::kWarpSize);
    info.max_shared_bytes = attribute(hip::kMaxSharedMemoryPerBlock);
    info.sms = attribute(hip::kMultiprocessorCount);
    return info;
  }

  // Unlike CUDA, HIP needs no opt-in for large shared memory.
  void* LoadFunction(const std::string& image, const std::string& name, uint32_t,
                     void* stream) override {
    const OnDevice scope(*this, DeviceOf(stream));
    void* module = nullptr;
    Call(hipModuleLoadData, &module, image.data());
    try {
      void* function = nullptr;
      Call(hipModuleGetFunction, &function, module, name.c_str());
      return function;
    } catch (const Error&) {
      hipModuleUnload.call(module);  // The first error is the one to report.
      throw;
    }
  }

 private:
  // A module belongs to the thread's current device, which need not be the stream's.
  class OnDevice {
   public:
    OnDevice(const Hip& hip, int device) : hip_(hip), device_(device) {
      hip_.Call(hip_.hipGetDevice, &previous_);
      if (previous_ != device_) hip_.Call(hip_.hipSetDevice, device_);
    }
    ~OnDevice() {
      if (previous_ != device_) hip_.hipSetDevice.call(previous_);
    }

   private:
    const Hip& hip_;
    int device_;
    int previous_ = 0;
  };

  template <typename Signature, typename... Arguments>
  void Call(const Function<Signature>& function, Arguments... arguments) const {
    Check(function.name, function.call(arguments...));
  }

  void Check(const char* function, int status) const {
    if (status == 0) return;
    hipGetLastError.call();  // Or XLA's next check on this thread would find it.
    throw DriverError(function, status, hipGetErrorName.call(status),
                      hipGetErrorString.call(status));
  }

  const SharedLibrary library_ = OpenLibrary();
  JAX_FUSED_HIP_FUNCTIONS(JAX_FUSED_FUNCTION_MEMBER)
  int version_ = 0;
};

}  // namespace

Driver& HipDriver() {
  static Driver* const driver = new Hip;
  return *driver;
}

}  // namespace jax_fused
