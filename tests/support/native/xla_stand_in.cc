// Calls the built handler as XLA does: xla_stand_in HANDLER DRIVER PLATFORM THREADS < CALLS
// A call is a line: device, plan and image in hex, and then the address and size of each buffer.
// The last buffer is a result.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <iostream>

#include "stand_in.h"
#include "xla/ffi/api/c_api.h"

namespace {

void* handler;
void* driver;
std::string platform;

template <typename Signature>
Signature* Find(void* library, const std::string& name) {
  return reinterpret_cast<Signature*>(dlsym(library, name.c_str()));
}

XLA_FFI_Error* CreateError(XLA_FFI_Error_Create_Args* args) {
  std::string message = args->message;
  stand_in::Record("error", args->errc, stand_in::Hex(message.data(), message.size()));
  return reinterpret_cast<XLA_FFI_Error*>(1);
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = args->ctx;
  return nullptr;
}

std::string ReadHex(std::istream& words) {
  std::string text, bytes;
  words >> text;  // It starts with an x, so that it may be empty.
  for (size_t i = 1; i < text.size(); i += 2) bytes += char(std::stoi(text.substr(i, 2), 0, 16));
  return bytes;
}

void Call(const std::string& line) {
  std::istringstream words(line);
  intptr_t device;
  words >> device;
  std::string plan = ReadHex(words), image = ReadHex(words);
  std::vector<int64_t> numbers;
  for (int64_t number; words >> number;) numbers.push_back(number);
  std::vector<XLA_FFI_Buffer> buffers;
  for (size_t i = 0; i < numbers.size(); i += 2) {
    void* data = reinterpret_cast<void*>(numbers[i]);
    buffers.push_back(
        {XLA_FFI_Buffer_STRUCT_SIZE, {}, XLA_FFI_DataType_U8, data, 1, &numbers[i + 1]});
  }
  std::vector<void*> pointers;
  for (XLA_FFI_Buffer& buffer : buffers) pointers.push_back(&buffer);
  std::vector<XLA_FFI_ArgType> operand_types(buffers.size(), XLA_FFI_ArgType_BUFFER);
  XLA_FFI_RetType result_type = XLA_FFI_RetType_BUFFER;

  XLA_FFI_ByteSpan names[] = {{"image", 5}, {"plan", 4}};
  XLA_FFI_ByteSpan values[] = {{image.data(), image.size()}, {plan.data(), plan.size()}};
  XLA_FFI_ByteSpan* name_pointers[] = {&names[0], &names[1]};
  void* value_pointers[] = {&values[0], &values[1]};
  XLA_FFI_AttrType types[] = {XLA_FFI_AttrType_STRING, XLA_FFI_AttrType_STRING};

  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = CreateError;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.ctx = reinterpret_cast<XLA_FFI_ExecutionContext*>(0x1000 + device);
  int64_t operands = buffers.size() - 1;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, {}, operands, operand_types.data(), pointers.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, {}, 1, &result_type, &pointers.back()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, {}, 2, types, name_pointers, value_pointers};

  // HIP's current device stays 0, since the handler must not depend on it.
  if (auto* activate = Find<int(void*)>(driver, "cuCtxSetCurrent")) activate(frame.ctx);
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (!Find<XLA_FFI_Handler>(handler, "jax_fused_" + platform + "_initialize")(&frame)) {
    stand_in::Record("initialized");
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    Find<XLA_FFI_Handler>(handler, "jax_fused_" + platform + "_execute")(&frame);
  }
  auto* is_undisturbed = Find<bool()>(driver, "stand_in_is_undisturbed");
  if (is_undisturbed && !is_undisturbed()) std::abort();
  std::fill(image.begin(), image.end(), 0);  // XLA frees it with the program.
}

}  // namespace

int main(int, char** argv) {
  handler = dlopen(argv[1], RTLD_NOW);
  driver = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);  // As JAX's plugins do.
  platform = argv[3];
  if (!handler || !driver) return std::cerr << dlerror(), 1;
  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  std::atomic<size_t> next = 0;
  std::vector<std::thread> threads(std::stoul(argv[4]));
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (size_t i; (i = next++) < lines.size();) Call(lines[i]);
    });
  }
  for (std::thread& thread : threads) thread.join();
}
