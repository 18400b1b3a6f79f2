#include "interpreter.h"

#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

namespace jax_fused {
namespace {

// Never destroyed: XLA's threads may outlive static destructors.
std::shared_mutex& mutex = *new std::shared_mutex;
Interpreter current = nullptr;

}  // namespace

void SetInterpreter(Interpreter interpreter) {
  std::unique_lock lock(mutex);
  current = interpreter;
}

void RunInterpreter(std::string_view call, const std::vector<Buffer>& buffers, size_t operands) {
  std::shared_lock lock(mutex);
  if (!current) {
    // These bytes are NaN in every float type. An error would leave other devices in a collective.
    for (size_t i = operands; i < buffers.size(); ++i) {
      std::memset(buffers[i].data, 0xff, buffers[i].bytes);
    }
    return;
  }
  char message[1024] = {};
  current(call.data(), call.size(), buffers.data(), buffers.size(), message, sizeof message - 1);
  if (message[0]) throw std::runtime_error(message);
}

}  // namespace jax_fused
