// What a kernel binary needs, what a device offers, and whether the two fit.
#ifndef JAX_FUSED_FFI_STAMP_H_
#define JAX_FUSED_FFI_STAMP_H_

#include <cstdint>
#include <string>

namespace jax_fused {

struct Stamp {
  std::string platform;
  std::string architecture;
  // CUDA: the assembler's release. ROCm: the code object version.
  uint32_t toolchain_major = 0;
  uint32_t toolchain_minor = 0;
  uint32_t warp_size = 0;
  uint32_t shared_bytes = 0;
};

struct DeviceInfo {
  std::string platform;
  std::string architecture;
  // The CUDA release that the driver is for, or the release of the HIP runtime.
  uint32_t driver_major = 0;
  uint32_t driver_minor = 0;
  uint32_t warp_size = 0;
  uint32_t max_shared_bytes = 0;
  uint32_t sms = 0;  // Or AMD's compute units.
};

// Throws an error that names both sides and the fix.
void CheckCompatible(const Stamp& stamp, const DeviceInfo& device);

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_STAMP_H_
