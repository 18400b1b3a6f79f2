#include "stamp.h"

#include <utility>

#include "error.h"

namespace jax_fused {
namespace {

constexpr uint32_t kOldestCodeObject = 4;

// From sm_90 on, Triton builds "a" binaries, which run on one architecture only. Earlier cubins
// also run on the later desktop chips of their generation. A code object names one chip.
bool RunsOn(const std::string& binary, const std::string& device) {
  if (binary == "sm_80" && device == "sm_86") return true;
  if ((binary == "sm_80" || binary == "sm_86") && device == "sm_89") return true;
  return binary == device;
}

// A driver loads the cubins of every toolkit up to the end of its own major release.
void CheckCubin(const Stamp& stamp, const DeviceInfo& device) {
  if (stamp.toolchain_major > device.driver_major) {
    throw Error(Error::kIncompatible, "it was assembled by CUDA ", stamp.toolchain_major, ".",
                stamp.toolchain_minor, ", but this driver is for CUDA ", device.driver_major, ".",
                device.driver_minor,
                ". Update the driver, or compile it again on this host with TRITON_PTXAS_PATH and "
                "TRITON_PTXAS_BLACKWELL_PATH unset.");
  }
}

void CheckCodeObject(const Stamp& stamp, const DeviceInfo& device) {
  uint32_t newest =
      std::pair(device.driver_major, device.driver_minor) >= std::pair(6u, 4u) ? 6 : 5;
  if (stamp.toolchain_major < kOldestCodeObject || stamp.toolchain_major > newest) {
    throw Error(Error::kIncompatible, "its code object has version ", stamp.toolchain_major,
                ", but ROCm ", device.driver_major, ".", device.driver_minor, " loads versions ",
                kOldestCodeObject, " to ", newest,
                ". Update ROCm and jax_fused, or compile it again with Triton 3.6 to 3.9.");
  }
}

}  // namespace

void CheckCompatible(const Stamp& stamp, const DeviceInfo& device) {
  if (stamp.platform != device.platform || !RunsOn(stamp.architecture, device.architecture)) {
    throw Error(Error::kIncompatible, "it was compiled for ", stamp.platform, " ",
                stamp.architecture, ", but this device is ", device.platform, " ",
                device.architecture, ". Compile it on this device, or export it with target=\"",
                device.architecture, "\". If there is no such target, use implementation=\"xla\".");
  }
  (device.platform == "cuda" ? CheckCubin : CheckCodeObject)(stamp, device);
  if (stamp.warp_size != device.warp_size) {
    throw Error(Error::kIncompatible, "it was compiled for warps of ", stamp.warp_size,
                " threads, but this device has ", device.warp_size,
                ". Use implementation=\"xla\".");
  }
  if (stamp.shared_bytes > device.max_shared_bytes) {
    throw Error(Error::kIncompatible, "it needs ", stamp.shared_bytes,
                " bytes of shared memory, but this device allows ", device.max_shared_bytes, ". ",
                stamp.architecture == device.architecture
                    ? "Use implementation=\"xla\"."
                    : "Export it with target=\"" + device.architecture + "\".");
  }
}

}  // namespace jax_fused
