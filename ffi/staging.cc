#include "staging.h"

namespace jax_fused {
namespace {

constexpr uint64_t kAlignment = 256;  // As XLA's own buffers have.

uint64_t Padded(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

void Staging::Run(Driver& driver, const std::vector<Buffer>& buffers, size_t operands, void* stream,
                  const std::function<void(const std::vector<Buffer>&)>& launch) {
  uint64_t bytes = 0;
  for (const Buffer& buffer : buffers) bytes += IsAligned(buffer) ? 0 : Padded(buffer.bytes);
  void* const graph = driver.CapturingGraph(stream);
  std::unique_ptr<Lease> lease = Take(driver, bytes, graph ? nullptr : stream, stream);
  char* next = static_cast<char*>(lease->block.data);
  if (graph) {
    driver.OnGraphDestroyed(
        graph, [](void* held) { delete static_cast<Lease*>(held); }, lease.get());
    lease.release();
  }

  std::vector<Buffer> aligned = buffers;
  for (Buffer& buffer : aligned) {
    if (IsAligned(buffer)) continue;
    driver.Copy(next, buffer.data, buffer.bytes, stream);  // A result may have first contents.
    buffer.data = next;
    next += Padded(buffer.bytes);
  }
  launch(aligned);
  for (size_t i = operands; i < buffers.size(); ++i) {
    if (IsAligned(buffers[i])) continue;
    driver.Copy(buffers[i].data, aligned[i].data, buffers[i].bytes, stream);
  }
}

std::unique_ptr<Staging::Lease> Staging::Take(Driver& driver, uint64_t bytes, void* idle_on,
                                              void* stream) {
  Buffer block{nullptr, kAlignment};
  while (block.bytes < bytes) block.bytes *= 2;  // Few sizes, so that blocks are reused.
  {
    std::lock_guard lock(mutex_);
    if (auto found = idle_[idle_on].extract(block.bytes)) block.data = found.mapped();
  }
  if (!block.data) block.data = driver.Allocate(block.bytes, stream);
  return std::unique_ptr<Lease>(new Lease{*this, idle_on, block});
}

Staging::Lease::~Lease() {
  std::lock_guard lock(owner.mutex_);
  owner.idle_[stream].emplace(block.bytes, block.data);
}

}  // namespace jax_fused
