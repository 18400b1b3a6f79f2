// The part of hip_runtime_api.h that we use, which is the same in ROCm 6 and 7.
// tests/support/native/hip_signatures.cc compares it with the real one.
#ifndef JAX_FUSED_FFI_HIP_API_H_
#define JAX_FUSED_FFI_HIP_API_H_

#include <cstddef>
#include <cstdint>

namespace jax_fused::hip {

inline constexpr int kMultiprocessorCount = 63;
inline constexpr int kMaxSharedMemoryPerBlock = 74;
inline constexpr int kWarpSize = 87;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusActive = 1;
inline constexpr unsigned kNoDestructorSync = 1;
inline constexpr unsigned kMoveReference = 1;

// hipDeviceProp_tR0600, whose layout the suffix fixes. No attribute gives the gfx name.
struct alignas(8) Properties {
  char before[1160];
  char architecture[256];  // Such as "gfx942:sramecc+:xnack-".
  char after[56];
};

#define JAX_FUSED_HIP_FUNCTIONS(X)                                                                \
  X(hipGetErrorName, const char*(int))                                                            \
  X(hipGetErrorString, const char*(int))                                                          \
  X(hipGetLastError, int())                                                                       \
  X(hipRuntimeGetVersion, int(int*))                                                              \
  X(hipGetStreamDeviceId, int(void*))                                                             \
  X(hipGetDevice, int(int*))                                                                      \
  X(hipSetDevice, int(int))                                                                       \
  X(hipDeviceGetAttribute, int(int*, int, int))                                                   \
  X(hipGetDevicePropertiesR0600, int(::jax_fused::hip::Properties*, int))                         \
  X(hipModuleLoadData, int(void**, const void*))                                                  \
  X(hipModuleUnload, int(void*))                                                                  \
  X(hipModuleGetFunction, int(void**, void*, const char*))                                        \
  X(hipMalloc, int(void**, size_t))                                                               \
  X(hipMemcpyDtoDAsync, int(void*, void*, size_t, void*))                                         \
  X(hipThreadExchangeStreamCaptureMode, int(int*))                                                \
  X(hipStreamGetCaptureInfo_v2, int(void*, int*, uint64_t*, void**, void* const**, size_t*))      \
  X(hipUserObjectCreate, int(void**, void*, void (*)(void*), unsigned, unsigned))                 \
  X(hipGraphRetainUserObject, int(void*, void*, unsigned, unsigned))                              \
  X(hipModuleLaunchKernel, int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                               unsigned, void*, void**, void**))

}  // namespace jax_fused::hip

#endif  // JAX_FUSED_FFI_HIP_API_H_
