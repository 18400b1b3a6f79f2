#include "launcher.h"

#include <algorithm>

#include "error.h"

namespace jax_fused {
namespace {

template <typename Action>
void NamingKernel(const Plan& plan, Action action) {
  try {
    action();
  } catch (const Error& error) {
    throw Error(error.kind(), "cannot run ", plan.kernel_name, ": ", error.what());
  }
}

void CheckBuffers(const Plan& plan, const std::vector<Buffer>& buffers) {
  if (buffers.size() != plan.buffer_bytes.size()) {
    throw Error(Error::kBadCall, "it was planned for ", plan.buffer_bytes.size(),
                " buffers, but got ", buffers.size());
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].bytes != plan.buffer_bytes[i]) {
      throw Error(Error::kBadCall, "buffer ", i, " was planned with ", plan.buffer_bytes[i],
                  " bytes, but has ", buffers[i].bytes);
    }
  }
}

LaunchShape ShapeOn(const DeviceInfo& device, const Plan& plan) {
  const uint32_t cluster = plan.attributes.cluster;
  uint64_t programs = plan.programs[0];
  if (plan.programs_per_sm != 0) {
    const uint64_t filling = uint64_t{plan.programs_per_sm} * device.sms / cluster;
    programs = std::clamp(filling, uint64_t{1}, programs);
  }
  return {{static_cast<uint32_t>(programs) * cluster, plan.programs[1], plan.programs[2]},
          plan.threads,
          plan.stamp.shared_bytes,
          plan.attributes};
}

}  // namespace

void Launcher::Initialize(std::string_view plan, std::string_view image, void* stream) {
  constexpr uint64_t kMix = 0x9e3779b97f4a7c15;  // It is odd, so distinct keys stay distinct.
  uint64_t key =
      (uint64_t{StatedChecksum(plan)} << 32 ^ reinterpret_cast<uintptr_t>(stream)) * kMix;
  std::atomic<uint64_t>& slot = initialized_[key >> (64 - kInitializedBits)];
  if (slot.load(std::memory_order_acquire) == key) return;
  Device& device = DeviceOf(stream);
  if (!Find(device, plan)) Load(device, plan, image, stream);
  slot.store(key, std::memory_order_release);
}

void Launcher::Launch(std::string_view plan, std::string_view image,
                      const std::vector<Buffer>& buffers, size_t operands, void* stream) {
  Device& device = DeviceOf(stream);
  const Call* call = Find(device, plan);
  if (!call) {
    ++late_loads_;
    call = &Load(device, plan, image, stream);
  }
  NamingKernel(call->plan, [&] {
    CheckBuffers(call->plan, buffers);
    auto run = [&](const std::vector<Buffer>& aligned) { Run(*call, aligned, stream); };
    if (std::all_of(buffers.begin(), buffers.end(), IsAligned)) return run(buffers);
    device.staging.Run(driver_, buffers, operands, stream, run);
  });
}

Launcher::Device& Launcher::DeviceOf(void* stream) {
  uintptr_t key = driver_.ContextOf(stream);
  std::lock_guard lock(devices_mutex_);
  return devices_[key];
}

const Launcher::Call* Launcher::Find(Device& device, std::string_view plan) {
  std::shared_lock lock(device.mutex);
  auto found = device.calls_by_plan.find(plan);
  return found == device.calls_by_plan.end() ? nullptr : &found->second;
}

const Launcher::Call& Launcher::Load(Device& device, std::string_view plan, std::string_view image,
                                     void* stream) {
  Call call{DecodePlan(plan), nullptr, {}};
  std::unique_lock lock(device.mutex);
  NamingKernel(call.plan, [&] {
    DeviceInfo info = driver_.Describe(driver_.DeviceOf(stream));
    CheckCompatible(call.plan.stamp, info);
    CheckImage(call.plan, image);
    call.shape = ShapeOn(info, call.plan);
    Module& module = device.modules_by_digest[call.plan.image_digest];
    if (!module.function) {
      module.image = image;
      module.function = driver_.LoadFunction(module.image, call.plan.kernel_name,
                                             call.shape.shared_bytes, stream);
    }
    call.function = module.function;
  });
  return device.calls_by_plan.try_emplace(std::string(plan), std::move(call)).first->second;
}

void Launcher::Run(const Call& call, const std::vector<Buffer>& buffers, void* stream) {
  // The driver copies what these point to before Launch returns, under graph capture too.
  uint64_t words[kMaxParameters];
  EncodedTensorMap maps[kMaxTensorMaps];
  void* parameters[kMaxParameters];
  EncodedTensorMap* next_map = maps;
  for (size_t i = 0; i < call.plan.parameters.size(); ++i) {
    const Parameter& parameter = call.plan.parameters[i];
    parameters[i] = &words[i];
    if (const auto* pointer = std::get_if<Pointer>(&parameter)) {
      words[i] = reinterpret_cast<uintptr_t>(buffers[pointer->buffer].data);
    } else if (const auto* scalar = std::get_if<Scalar>(&parameter)) {
      words[i] = scalar->bits;
    } else {
      const auto& map = std::get<TensorMap>(parameter);
      driver_.EncodeTensorMap(map, buffers[map.buffer].data, next_map);
      parameters[i] = next_map++;
    }
  }
  driver_.Launch(call.function, call.shape, stream, parameters);
}

}  // namespace jax_fused
