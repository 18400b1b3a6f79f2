// Finds the runtime's FFI version, for which JAX has no API. XLA calls a handler for its metadata
// while registering it, and that call carries the version.
#include "xla/ffi/api/c_api.h"

namespace {

// Registration is synchronous, so a thread reads what its own left here.
thread_local int runtime_version[2] = {-1, -1};

}  // namespace

#pragma GCC visibility push(default)

// It claims the oldest version, so that a runtime which refuses the real handler still takes it.
extern "C" XLA_FFI_Error* jax_fused_probe(XLA_FFI_CallFrame* frame) {
  runtime_version[0] = frame->api->api_version.major_version;
  runtime_version[1] = frame->api->api_version.minor_version;
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  if (extension && extension->extension_base.type == XLA_FFI_Extension_Metadata) {
    extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 1};
    extension->metadata->traits = 0;
  }
  return nullptr;
}

// The major and minor version of the headers that this library was built with, then those of the
// runtime that was probed since the last call, or -1.
extern "C" void jax_fused_ffi_versions(int versions[4]) {
  versions[0] = XLA_FFI_API_MAJOR;
  versions[1] = XLA_FFI_API_MINOR;
  for (int i = 0; i < 2; ++i) {
    versions[2 + i] = runtime_version[i];
    runtime_version[i] = -1;
  }
}

#pragma GCC visibility pop
