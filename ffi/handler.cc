// The XLA FFI entry points: one handler for every kernel.
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "error.h"
#include "interpreter.h"
#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_fused {
namespace {

namespace ffi = xla::ffi;

struct OpaqueStream;
using Platform = Driver& (*)();

// Never destroyed: XLA's threads may outlive static destructors.
template <Platform platform>
Launcher& LauncherFor() {
  static Launcher* const launcher = new Launcher(platform());
  return *launcher;
}

ffi::ErrorCode CodeOf(Error::Kind kind) {
  if (kind == Error::kBadCall) return ffi::ErrorCode::kInvalidArgument;
  if (kind == Error::kIncompatible) return ffi::ErrorCode::kFailedPrecondition;
  return ffi::ErrorCode::kInternal;
}

template <typename Action>
ffi::Error Reporting(Action action) {
  const char* const prefix = "jax_fused: ";
  try {
    action();
    return ffi::Error::Success();
  } catch (const Error& error) {
    return ffi::Error(CodeOf(error.kind()), std::string(prefix) + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string(prefix) + error.what());
  }
}

template <typename T>
T ValueOf(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw Error(Error::kBadCall, result.error().message());
  return *std::move(result);
}

std::vector<Buffer> Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  auto add = [&](const ffi::AnyBuffer& b) {
    buffers.push_back({b.untyped_data(), b.size_bytes()});
  };
  for (size_t i = 0; i < operands.size(); ++i) add(ValueOf(operands.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < results.size(); ++i) add(*ValueOf(results.get<ffi::AnyBuffer>(i)));
  return buffers;
}

template <Platform platform>
ffi::Error Initialize(OpaqueStream* stream, std::string_view plan, std::string_view image) {
  return Reporting([&] { LauncherFor<platform>().Initialize(plan, image, stream); });
}

template <Platform platform>
ffi::Error Execute(OpaqueStream* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view plan, std::string_view image) {
  return Reporting([&] {
    LauncherFor<platform>().Launch(plan, image, Buffers(operands, results), operands.size(),
                                   stream);
  });
}

ffi::Error Interpret(ffi::RemainingArgs operands, ffi::RemainingRets results,
                     std::string_view call) {
  return Reporting([&] { RunInterpreter(call, Buffers(operands, results), operands.size()); });
}

auto BindInterpret() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("call");
}

auto BindInitialize() {
  return ffi::Ffi::BindInitialize()
      .Ctx<ffi::PlatformStream<OpaqueStream*>>()
      .Attr<std::string_view>("plan")
      .Attr<std::string_view>("image");
}

auto BindExecute() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<OpaqueStream*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("plan")
      .Attr<std::string_view>("image");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fused_cuda_initialize, Initialize<CudaDriver>, BindInitialize(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fused_cuda_execute, Execute<CudaDriver>, BindExecute(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fused_rocm_initialize, Initialize<HipDriver>, BindInitialize(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fused_rocm_execute, Execute<HipDriver>, BindExecute(),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fused_interpret, Interpret, BindInterpret());

extern "C" void jax_fused_set_interpreter(Interpreter function) { SetInterpreter(function); }

// Lets the GPU tests see that XLA's initialize stage did all the loading.
extern "C" uint64_t jax_fused_late_loads() { return Launcher::late_loads(); }

#pragma GCC visibility pop

}  // namespace jax_fused
