// Compiles only if ffi/hip_api.h agrees with AMD's header.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // Or hipMalloc is overloaded.
#include <hip/hip_runtime_api.h>

#include <cstddef>

#include "hip_api.h"
#include "same_abi.h"

using namespace jax_fused::hip;

JAX_FUSED_HIP_FUNCTIONS(CHECK_FUNCTION)

static_assert(kMultiprocessorCount == hipDeviceAttributeMultiprocessorCount);
static_assert(kMaxSharedMemoryPerBlock == hipDeviceAttributeMaxSharedMemoryPerBlock);
static_assert(kWarpSize == hipDeviceAttributeWarpSize);
static_assert(offsetof(Properties, architecture) == offsetof(hipDeviceProp_tR0600, gcnArchName));
static_assert(sizeof(Properties::architecture) == sizeof(hipDeviceProp_tR0600::gcnArchName));
static_assert(kCaptureModeRelaxed == hipStreamCaptureModeRelaxed);
static_assert(kCaptureStatusActive == hipStreamCaptureStatusActive);
static_assert(kNoDestructorSync == hipUserObjectNoDestructorSync);
static_assert(kMoveReference == hipGraphUserObjectMove);
