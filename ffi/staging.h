// Aligned copies of misaligned buffers.
//
// Kernels are compiled for 16-byte alignment, which TMA needs too. XLA's dynamic-slice fusion hands
// a call a slice in place, at any offset. To forbid that fusion would copy every layer's weights in
// a scan, so the rare misaligned slice is copied here.
#ifndef JAX_FUSED_FFI_STAGING_H_
#define JAX_FUSED_FFI_STAGING_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "driver.h"

namespace jax_fused {

struct Buffer {
  void* data;
  uint64_t bytes;
};

inline bool IsAligned(const Buffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0;
}

// One device's memory for such copies. It is reused and never freed, since freeing synchronises the
// device. XLA's own scratch would not do: a captured graph outlives it. Safe across threads.
class Staging {
 public:
  // Calls `launch` with aligned buffers, and copies those after the `operands` back.
  void Run(Driver& driver, const std::vector<Buffer>& buffers, size_t operands, void* stream,
           const std::function<void(const std::vector<Buffer>&)>& launch);

 private:
  // Returns to the idle blocks when it is destroyed.
  struct Lease {
    Staging& owner;
    void* stream;
    Buffer block;
    ~Lease();
  };

  std::unique_ptr<Lease> Take(Driver& driver, uint64_t bytes, void* idle_on, void* stream);

  std::mutex mutex_;
  // By stream, and then by size. A stream's blocks may still be in use by its earlier work. Those
  // under nullptr come from destroyed graphs, and are not in use at all.
  std::map<void*, std::multimap<uint64_t, void*>> idle_;
};

}  // namespace jax_fused

#endif  // JAX_FUSED_FFI_STAGING_H_
