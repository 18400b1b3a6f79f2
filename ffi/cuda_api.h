// The part of cuda.h that we use. The tests' cuda_signatures.cc compares it with the real one.
#ifndef JAX_FUSED_FFI_CUDA_API_H_
#define JAX_FUSED_FFI_CUDA_API_H_

#include <cstddef>
#include <cstdint>

namespace jax_fused::cuda {

inline constexpr int kWarpSize = 10;
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kMaxSharedMemoryPerBlockOptIn = 97;
inline constexpr int kMaxDynamicSharedSizeBytes = 8;
inline constexpr int kInterleaveNone = 0;
inline constexpr int kL2Promotion128Bytes = 2;
inline constexpr int kFillWithZeros = 0;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusActive = 1;
inline constexpr unsigned kNoDestructorSync = 1;
inline constexpr unsigned kMoveReference = 1;
inline constexpr int kCooperative = 2;
inline constexpr int kClusterDimension = 4;
inline constexpr int kClusterSchedulingPolicy = 5;
inline constexpr int kProgrammaticSerialization = 6;
inline constexpr unsigned kSpread = 1;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

#define JAX_FUSED_CUDA_FUNCTIONS(X)                                                            \
  X(cuGetErrorName, int(int, const char**))                                                    \
  X(cuGetErrorString, int(int, const char**))                                                  \
  X(cuDriverGetVersion, int(int*))                                                             \
  X(cuCtxGetCurrent, int(void**))                                                              \
  X(cuCtxGetDevice, int(int*))                                                                 \
  X(cuDeviceGetAttribute, int(int*, int, int))                                                 \
  X(cuModuleLoadData, int(void**, const void*))                                                \
  X(cuModuleUnload, int(void*))                                                                \
  X(cuModuleGetFunction, int(void**, void*, const char*))                                      \
  X(cuFuncSetAttribute, int(void*, int, int))                                                  \
  X(cuMemAlloc_v2, int(uint64_t*, size_t))                                                     \
  X(cuMemcpyDtoDAsync_v2, int(uint64_t, uint64_t, size_t, void*))                              \
  X(cuThreadExchangeStreamCaptureMode, int(int*))                                              \
  X(cuStreamGetCaptureInfo_v2, int(void*, int*, uint64_t*, void**, void* const**, size_t*))    \
  X(cuUserObjectCreate, int(void**, void*, void (*)(void*), unsigned, unsigned))               \
  X(cuGraphRetainUserObject, int(void*, void*, unsigned, unsigned))                            \
  X(cuTensorMapEncodeTiled, int(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, \
                                const uint32_t*, const uint32_t*, int, int, int, int))         \
  X(cuLaunchKernelEx, int(const cuda::LaunchConfig*, void*, void**, void**))                   \
  X(cuLaunchKernel, int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,     \
                        unsigned, void*, void**, void**))

}  // namespace jax_fused::cuda

#endif  // JAX_FUSED_FFI_CUDA_API_H_
