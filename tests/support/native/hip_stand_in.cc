// A libamdhip64.so that records its calls. AMD's own header declares what it defines.
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <utility>

#include "stand_in.h"

using namespace stand_in;

static thread_local hipError_t last_error = hipSuccess;

#define MAY_FAIL \
  if (Fails(__func__)) return last_error = hipErrorUnknown

const char* hipGetErrorName(hipError_t) { return "NAME"; }
const char* hipGetErrorString(hipError_t) { return "text"; }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
int hipGetStreamDeviceId(hipStream_t stream) { return Fails(__func__) ? -1 : DeviceOf(stream); }

hipError_t hipRuntimeGetVersion(int* version) {
  MAY_FAIL;
  *version = Number("VERSION");
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  MAY_FAIL;
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  MAY_FAIL;
  current_device = device;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  MAY_FAIL;
  switch (which) {
    case hipDeviceAttributeWarpSize:
      return *value = Number("WARP_SIZE"), hipSuccess;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
      return *value = Number("SHARED_BYTES"), hipSuccess;
    case hipDeviceAttributeMultiprocessorCount:
      return *value = 10 + device, hipSuccess;
    default:
      return hipErrorInvalidValue;
  }
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
  MAY_FAIL;
  std::memset(properties, 'x', sizeof *properties);
  std::strcpy(properties->gcnArchName, Setting("ARCHITECTURES").at(device).c_str());
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  MAY_FAIL;
  *module = reinterpret_cast<hipModule_t>(Load(image));
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) {
  Unload(reinterpret_cast<Module*>(module));
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  MAY_FAIL;
  reinterpret_cast<Module*>(module)->function = name;
  *function = reinterpret_cast<hipFunction_t>(module);
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  MAY_FAIL;
  *mode = hipStreamCaptureMode(std::exchange(capture_mode, *mode));
  return hipSuccess;
}

hipError_t hipMalloc(void** data, size_t bytes) {
  MAY_FAIL;
  *data = reinterpret_cast<void*>(Allocate(bytes));
  return *data ? hipSuccess : hipErrorStreamCaptureUnsupported;
}

hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t) {
  MAY_FAIL;
  Record("copy", reinterpret_cast<uintptr_t>(to), reinterpret_cast<uintptr_t>(from), bytes);
  return hipSuccess;
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long*, hipGraph_t* graph,
                                      const hipGraphNode_t**, size_t*) {
  MAY_FAIL;
  *status = IsCapturing() ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  *graph = reinterpret_cast<hipGraph_t>(stream);
  return hipSuccess;
}

hipError_t hipUserObjectCreate(hipUserObject_t*, void* data, hipHostFn_t callback, unsigned,
                               unsigned) {
  MAY_FAIL;
  held_by_graphs.emplace_back(callback, data);
  return hipSuccess;
}

hipError_t hipGraphRetainUserObject(hipGraph_t, hipUserObject_t, unsigned, unsigned) {
  MAY_FAIL;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void** parameters, void** extra) {
  MAY_FAIL;
  auto* module = reinterpret_cast<Module*>(function);
  bool ok = Launch(module, {gx, gy, gz, bx, by, bz}, shared, stream, parameters, extra);
  return ok ? hipSuccess : hipErrorInvalidHandle;
}

// For xla_stand_in.cc: whether a call left this thread as XLA had it.
extern "C" bool stand_in_is_undisturbed() { return current_device == 0 && !last_error; }
