// What the two stand-in driver libraries share. They read their devices from the environment, and
// print each call as a line of JSON. tests/stand_ins.py is the other side.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace stand_in {

inline std::vector<std::string> Setting(const std::string& name) {
  std::istringstream text(std::getenv(("STAND_IN_" + name).c_str()));
  std::vector<std::string> words;
  for (std::string word; text >> word;) words.push_back(word);
  return words;
}

inline int Number(const std::string& name, int index = 0) {
  return std::stoi(Setting(name).at(index));
}

// The function named by STAND_IN_FAILING fails at its first call.
inline bool Fails(const char* function) {
  static std::once_flag once;
  bool fails = false;
  if (Setting("FAILING") == std::vector<std::string>{function}) {
    std::call_once(once, [&] { fails = true; });
  }
  return fails;
}

inline std::string Hex(const void* data, size_t size) {
  std::string text;
  for (size_t i = 0; i < size; ++i) {
    unsigned char byte = static_cast<const unsigned char*>(data)[i];
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return '"' + text + '"';
}

template <typename T>
std::string List(const T* items, size_t count) {
  std::ostringstream text;
  for (size_t i = 0; i < count; ++i) text << (i ? "," : "") << items[i];
  return "[" + text.str() + "]";
}

template <typename... Fields>
void Record(const char* kind, const Fields&... fields) {
  std::ostringstream line;
  ((line << "," << fields), ...);
  std::printf("[\"%s\"%s]\n", kind, line.str().c_str());
}

inline thread_local int current_device = 0;

// It serves as its function too.
struct Module {
  int device;
  const void* image;
  std::string image_when_loaded;
  std::string function;
};

inline Module* Load(const void* image) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // Lets other first calls catch up.
  std::string bytes = Hex(image, Number("IMAGE_BYTES"));
  Record("load", current_device, bytes);
  return new Module{current_device, image, bytes, ""};
}

inline void Unload(Module* module) {
  Record("unload", module->device);
  delete module;
}

// The streams that xla_stand_in.cc hands out.
inline int DeviceOf(const void* stream) { return reinterpret_cast<intptr_t>(stream) - 0x1000; }

// Every stream captures if STAND_IN_CAPTURES is set. Graphs are destroyed after so many launches.
inline bool IsCapturing() { return Number("CAPTURES") > 0; }
inline thread_local int capture_mode = 1;  // Both vendors' "thread local". 2 is "relaxed".
inline thread_local std::vector<std::pair<void (*)(void*), void*>> held_by_graphs;

// Returns 0 where a real driver would refuse.
inline uintptr_t Allocate(size_t bytes) {
  static std::atomic<uintptr_t> next = 1 << 20;
  if (IsCapturing() && capture_mode != 2) return 0;
  Record("allocate", current_device, bytes);
  return next.fetch_add(1 << 20);
}

inline void DestroyOldGraphs() {
  if (!IsCapturing() || held_by_graphs.size() < size_t(Number("CAPTURES"))) return;
  for (auto [callback, data] : std::exchange(held_by_graphs, {})) callback(data);
}

// Like a real driver, it takes the size of each parameter from the binary's metadata.
inline bool Launch(const Module* module, const std::vector<unsigned>& grid_and_block,
                   unsigned shared, const void* stream, void** parameters, void** extra) {
  if (extra || module->device != DeviceOf(stream) || module->device != current_device ||
      module->image_when_loaded != Hex(module->image, Number("IMAGE_BYTES"))) {
    return false;
  }
  std::vector<std::string> bytes;
  for (const std::string& size : Setting("PARAMETER_BYTES")) {
    bytes.push_back(Hex(parameters[bytes.size()], std::stoul(size)));
  }
  Record("launch", module->device, '"' + module->function + '"', List(&grid_and_block[0], 3),
         List(&grid_and_block[3], 3), shared, List(bytes.data(), bytes.size()));
  DestroyOldGraphs();
  return capture_mode == 1;
}

}  // namespace stand_in
