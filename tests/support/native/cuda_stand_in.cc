// A libcuda.so.1 that records its calls. NVIDIA's own header declares what it defines.
#include <cuda.h>

#include "stand_in.h"

using namespace stand_in;

#define MAY_FAIL \
  if (Fails(__func__)) return CUDA_ERROR_UNKNOWN

CUresult cuGetErrorName(CUresult, const char** name) { return *name = "NAME", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "text", CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  MAY_FAIL;
  *version = Number("VERSION");
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_device = DeviceOf(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  MAY_FAIL;
  *context = reinterpret_cast<CUcontext>(0x1000 + current_device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  MAY_FAIL;
  *device = current_device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  MAY_FAIL;
  int sm = std::stoi(Setting("ARCHITECTURES").at(device).substr(3));
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = sm / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = sm % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return *value = Number("WARP_SIZE"), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return *value = Number("SHARED_BYTES"), CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = 10 + device, CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  MAY_FAIL;
  *module = reinterpret_cast<CUmodule>(Load(image));
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  Unload(reinterpret_cast<Module*>(module));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  MAY_FAIL;
  reinterpret_cast<Module*>(module)->function = name;
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  MAY_FAIL;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  Record("allow_shared", value);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  MAY_FAIL;
  *mode = CUstreamCaptureMode(std::exchange(capture_mode, *mode));
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  MAY_FAIL;
  *address = Allocate(bytes);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  MAY_FAIL;
  Record("copy", to, from, bytes);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t*, CUgraph* graph, const CUgraphNode**,
                                              size_t*) {
  MAY_FAIL;
  *status = IsCapturing() ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  *graph = reinterpret_cast<CUgraph>(stream);
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject*, void* data, CUhostFn callback, unsigned, unsigned) {
  MAY_FAIL;
  held_by_graphs.emplace_back(callback, data);
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned) {
  MAY_FAIL;
  return CUDA_SUCCESS;
}

// The descriptor is the address, and then only ones.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  MAY_FAIL;
  if (reinterpret_cast<uintptr_t>(map) % 64 || interleave || fill) return CUDA_ERROR_INVALID_VALUE;
  Record("tensor_map", type, swizzle, List(sizes, rank), List(strides, rank - 1), List(box, rank),
         List(steps, rank));
  for (cuuint64_t& word : map->opaque) word = ~cuuint64_t{0};
  map->opaque[0] = reinterpret_cast<uintptr_t>(data);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  MAY_FAIL;
  auto* module = reinterpret_cast<Module*>(function);
  bool ok = Launch(module, {gx, gy, gz, bx, by, bz}, shared, stream, parameters, extra);
  return ok ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto [x, y, z] = config->attrs[i].value.clusterDim;  // Any other value is in x.
    Record("attribute", config->attrs[i].id, x, y, z);
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}
