// Loads and launches kernels through a Driver. Knows neither XLA nor a vendor.
#ifndef JAX_FUSED_FFI_LAUNCHER_H_
#define JAX_FUSED_FFI_LAUNCHER_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "plan.h"
#include "staging.h"

namespace jax_fused {

// Safe across threads. Modules stay loaded for the life of the process, since a captured graph
// may refer to them at any later time.
class Launcher {
 public:
  explicit Launcher(Driver& driver) : driver_(driver) {}

  // Checks the call and loads its binary on the stream's device, the first time only.
  void Initialize(std::string_view plan, std::string_view image, void* stream);
  // `buffers` has the `operands`, and then the results.
  void Launch(std::string_view plan, std::string_view image, const std::vector<Buffer>& buffers,
              size_t operands, void* stream);

  // Launches that Initialize had not seen. Loading then can deadlock with a collective.
  static uint64_t late_loads() { return late_loads_; }

 private:
  struct Call {
    Plan plan;
    void* function;
    LaunchShape shape;
  };

  struct Module {
    std::string image;  // HIP may read it after the load, and XLA promises no alignment.
    void* function = nullptr;
  };

  // One lock for each device, so that a load on one never waits for another.
  struct Device {
    std::shared_mutex mutex;
    std::map<std::string, Call, std::less<>> calls_by_plan;
    std::map<std::string, Module> modules_by_digest;
    Staging staging;
  };

  Device& DeviceOf(void* stream);
  static const Call* Find(Device& device, std::string_view plan);
  const Call& Load(Device& device, std::string_view plan, std::string_view image, void* stream);
  void Run(const Call& call, const std::vector<Buffer>& buffers, void* stream);

  // XLA initializes every call in every run, even when it then only replays a graph, so a repeat
  // must be found without a lock. A false hit is harmless: Launch compares the whole plan.
  static constexpr int kInitializedBits = 12;
  std::atomic<uint64_t> initialized_[1 << kInitializedBits] = {};

  Driver& driver_;
  std::mutex devices_mutex_;
  std::map<uintptr_t, Device> devices_;
  static inline std::atomic<uint64_t> late_loads_ = 0;
};

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_LAUNCHER_H_
