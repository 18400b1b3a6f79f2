// All that the launcher asks of a GPU vendor. A platform is one implementation of Driver,
// bound to its entry points in handler.cc.
#ifndef JAX_FUSED_FFI_DRIVER_H_
#define JAX_FUSED_FFI_DRIVER_H_

#include <cstdint>
#include <string>

#include "plan.h"
#include "stamp.h"

namespace jax_fused {

struct alignas(64) EncodedTensorMap {
  uint64_t words[16];
};

struct LaunchShape {
  uint32_t ctas[3];
  uint32_t threads;
  uint32_t shared_bytes;
  LaunchAttributes attributes;
};

// Methods that take a stream run inside a call from XLA. All throw Error.
class Driver {
 public:
  virtual ~Driver() = default;

  // These three run during graph capture too, so they must not allocate or synchronise.
  virtual uintptr_t ContextOf(void* stream) = 0;  // What a loaded module belongs to.
  virtual void EncodeTensorMap(const TensorMap& map, void* data, EncodedTensorMap* encoded) = 0;
  virtual void Launch(void* function, LaunchShape shape, void* stream, void** parameters) = 0;

  // For staging.h. These may run during capture too.
  virtual void* Allocate(uint64_t bytes, void* stream) = 0;
  virtual void Copy(void* to, void* from, uint64_t bytes, void* stream) = 0;
  virtual void* CapturingGraph(void* stream) = 0;  // Or nullptr.
  // `callback` runs on any thread, once the graph and its copies have run for the last time.
  virtual void OnGraphDestroyed(void* graph, void (*callback)(void*), void* data) = 0;

  virtual int DeviceOf(void* stream) = 0;
  virtual DeviceInfo Describe(int device) = 0;
  // The image must outlive the function.
  virtual void* LoadFunction(const std::string& image, const std::string& name,
                             uint32_t shared_bytes, void* stream) = 0;
};

// Each opens its library at the first call that succeeds, and is never destroyed: XLA's threads
// may outlive static destructors.
Driver& CudaDriver();
Driver& HipDriver();

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_DRIVER_H_
