// The two interfaces through which torch asks a device type for its cards, streams and events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "generator.h"
#include "memory.h"

namespace fake_cuda {

// The host has seen this work end, so the data of its copies to pinned memory appears.
inline void host_has_seen(const Clock& clock) {
  LateWrites arrived;
  {
    Lock lock(state_mutex);
    host_clock.wait_for(clock);
    for (auto [_, allocation] : pinned_allocations)
      for (const Access& access : allocation->accesses.running)
        if (access.is_late() && access.precedes(nullptr)) arrived.push_back(access.late_write);
  }
  for (auto& write : arrived) write->complete();
}

inline void synchronise(const Clock& clock, const std::string& cause) {
  use_driver();
  raise_late_error();
  host_has_seen(clock);
  if (synchronisation_listener) synchronisation_listener(cause.c_str());
}

inline Clock clock_of(c10::DeviceIndex card, c10::StreamId id) {
  Lock lock(state_mutex);
  return stream_of(card, id).clock;
}

inline void synchronise_current_stream(c10::DeviceIndex card, const std::string& cause) {
  synchronise(clock_of(card, current_stream_ids[card]), cause);
}

// Work is reported as unfinished the first time that the host asks, so that both branches of the caller get run.
inline bool has_ended(const Clock& clock) {
  static Clock& asked_about = *new Clock;
  {
    Lock lock(state_mutex);
    asked_about.wait_for(host_clock);
    if (!asked_about.has_waited_for(clock)) {
      asked_about.wait_for(clock);
      return false;
    }
  }
  host_has_seen(clock);
  return true;
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return card_count(); }

  c10::Device getDevice() const override {
    use_driver();
    return {c10::kCUDA, current_card};
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    current_card = checked_card(device.index());
    return previous;
  }

  void setDevice(c10::Device device) const override { exchangeDevice(device); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, checked_card(device.index())}, id);
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream_ids[checked_card(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }

  // As in torch, new streams come in turn from a pool of 32.
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> made = 0;
    use_driver();
    return stream(device, made++ % 32 + 1);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream_ids[next.device_index()], next.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {clock_of(stream.device_index(), stream.id()), std::chrono::steady_clock::now()};
  }

  // An event that was never recorded is null, and counts as ended.
  static Clock clock_at(void* event) { return event ? static_cast<Event*>(event)->clock : Clock(); }

  void block(void* event, const c10::Stream& stream) const override {
    Lock lock(state_mutex);
    stream_of(stream).clock.wait_for(clock_at(event));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return has_ended(clock_at(event)); }
  void synchronizeEvent(void* event) const override { synchronise(clock_at(event), "synchronize"); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  bool queryStream(const c10::Stream& stream) const override {
    return has_ended(clock_of(stream.device_index(), stream.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronise(clock_of(stream.device_index(), stream.id()), "synchronize");
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    Clock all;
    {
      Lock lock(state_mutex);
      for (auto& [_, stream] : all_streams)
        if (stream.card == checked_card(index)) all.wait_for(stream.clock);
    }
    synchronise(all, "synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace fake_cuda

namespace at {

// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return fake_cuda::driver_process == getpid(); }
  DeviceIndex deviceCount() const override { return fake_cuda::card_count(); }
  DeviceIndex getCurrentDevice() const override { return fake_cuda::current_card; }
  Allocator* getPinnedMemoryAllocator() const override { return &fake_cuda::pinned_allocator; }
  bool isPinnedPtr(const void* pointer) const override { return fake_cuda::is_pinned(pointer); }

  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return fake_cuda::default_generators[fake_cuda::checked_card(index)];
  }

  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<fake_cuda::Generator>(index); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
