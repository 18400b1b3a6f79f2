// Lets Python ask, before it compiles anything, what the handler will find on a device.
#include <cstdio>
#include <exception>
#include <string_view>

#include "driver.h"
#include "stamp.h"

namespace jax_fused {

#pragma GCC visibility push(default)

// jax_fused/_runtime/handler.py mirrors it.
struct Verdict {
  uint32_t driver_major, driver_minor, max_shared_bytes, sms;
  char refusal[512];  // Empty if a binary with the stamp would be loaded.
};

extern "C" void jax_fused_examine(int device, const char* platform, const char* architecture,
                                  uint32_t toolchain_major, uint32_t warp_size, Verdict* verdict) {
  *verdict = {};
  try {
    Driver& driver = std::string_view(platform) == "cuda" ? CudaDriver() : HipDriver();
    const DeviceInfo info = driver.Describe(device);
    *verdict = {info.driver_major, info.driver_minor, info.max_shared_bytes, info.sms, {}};
    CheckCompatible({platform, architecture, toolchain_major, 0, warp_size, 0}, info);
  } catch (const std::exception& error) {
    std::snprintf(verdict->refusal, sizeof verdict->refusal, "%s", error.what());
  }
}

#pragma GCC visibility pop

}  // namespace jax_fused
