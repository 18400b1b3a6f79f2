// Compiles only if ffi/cuda_api.h agrees with NVIDIA's header.
#define __CUDA_API_VERSION_INTERNAL  // CUDA 13 declares the older versions of a symbol only so.
#include <cuda.h>

#include "cuda_api.h"
#include "driver.h"
#include "same_abi.h"

namespace cuda = jax_fused::cuda;
using namespace cuda;

JAX_FUSED_CUDA_FUNCTIONS(CHECK_FUNCTION)

static_assert(kWarpSize == CU_DEVICE_ATTRIBUTE_WARP_SIZE);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMaxSharedMemoryPerBlockOptIn ==
              CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kMaxDynamicSharedSizeBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(kL2Promotion128Bytes == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(kFillWithZeros == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(sizeof(jax_fused::EncodedTensorMap) == sizeof(CUtensorMap));
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kCaptureStatusActive == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(kNoDestructorSync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(kMoveReference == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(kCooperative == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
static_assert(kClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kClusterSchedulingPolicy == CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
static_assert(kProgrammaticSerialization == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kSpread == CU_CLUSTER_SCHEDULING_POLICY_SPREAD);
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
