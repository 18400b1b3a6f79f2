// Runs each plan on standard input through the launcher, and prints what became of it. It is built
// with sanitizers. A plan comes after its length, in 4 bytes.
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "error.h"
#include "launcher.h"

namespace {

using namespace jax_fused;

// Reads all that a real driver would.
class ReadingDriver final : public Driver {
 public:
  const Plan* plan = nullptr;

  uintptr_t ContextOf(void*) override { return 0; }
  int DeviceOf(void*) override { return 0; }
  DeviceInfo Describe(int) override {
    return {plan->stamp.platform, plan->stamp.architecture, 12, 8, 32, 1 << 20, 132};
  }
  void* LoadFunction(const std::string&, const std::string&, uint32_t, void*) override {
    return this;
  }

  // Every buffer here is aligned.
  void* Allocate(uint64_t, void*) override { std::abort(); }
  void Copy(void*, void*, uint64_t, void*) override { std::abort(); }
  void* CapturingGraph(void*) override { std::abort(); }
  void OnGraphDestroyed(void*, void (*)(void*), void*) override { std::abort(); }

  void EncodeTensorMap(const TensorMap& map, void*, EncodedTensorMap* encoded) override {
    *encoded = {};
    for (uint32_t i = 0; i < map.rank; ++i) {
      encoded->words[i] = map.sizes[i] ^ map.byte_strides[i] ^ map.box[i];
    }
  }

  void Launch(void*, LaunchShape shape, void*, void** parameters) override {
    if (shape.ctas[0] == 0 || shape.ctas[1] == 0 || shape.ctas[2] == 0 || shape.threads == 0)
      std::abort();
    for (size_t i = 0; i < plan->parameters.size(); ++i) {
      bool is_map = std::holds_alternative<TensorMap>(plan->parameters[i]);
      sum_ += static_cast<volatile char*>(parameters[i])[is_map ? 127 : 7];
    }
  }

 private:
  unsigned sum_ = 0;
};

void Run(std::string_view bytes) {
  Plan plan = DecodePlan(bytes);
  ReadingDriver driver;
  driver.plan = &plan;
  std::vector<Buffer> buffers;
  for (uint64_t size : plan.buffer_bytes) buffers.push_back({nullptr, size});
  Launcher(driver).Launch(bytes, "image", buffers, 0, nullptr);
}

}  // namespace

int main() {
  for (uint32_t size; std::fread(&size, 4, 1, stdin) == 1;) {
    std::vector<char> bytes(size);  // Exactly as long, so that a read past the end is caught.
    if (size && std::fread(bytes.data(), size, 1, stdin) != 1) return 1;
    try {
      Run({bytes.data(), size});
      std::cout << "launched\n";
    } catch (const Error& error) {
      std::cout << error.what() << "\n";
    }
  }
}
