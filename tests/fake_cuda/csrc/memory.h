// The allocators of device memory and of pinned memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <set>

#include "accesses.h"

namespace fake_cuda {

struct Card {
  int64_t capacity = setting("FAKE_CUDA_MEMORY", int64_t(80) << 30);
  double fraction = 1;  // of the capacity that this process may use
  c10::CachingAllocator::Stat bytes, allocations;
};

inline Card& card(int index) {
  static Card cards[MOST_CARDS];
  return cards[checked_card(index)];
}

struct Allocation {
  char* data;
  int64_t size;
  Card* card = nullptr;  // null for pinned memory
  const Stream* stream = nullptr;  // the one on which CUDA's caching allocator would hand the memory out again
  std::set<const Stream*> recorded_streams;
  Accesses accesses;
};

// By their first addresses. Both need `state_mutex`.
using Allocations = std::map<const char*, Allocation*>;
inline Allocations &device_allocations = *new Allocations, &pinned_allocations = *new Allocations;

inline Allocation* allocation_at(const Allocations& allocations, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  Allocation* found = std::prev(next)->second;
  return address < found->data + std::max<int64_t>(found->size, 1) ? found : nullptr;
}

// Fresh memory is filled with ones, which is NaN in every floating-point type.
inline Allocation* new_allocation(size_t size) {
  auto data = static_cast<char*>(aligned_alloc(64, size / 64 * 64 + 64));
  TORCH_CHECK(data, "The host has no memory for ", size, " bytes of the stand-in device.");
  memset(data, 0xff, size);
  return new Allocation{data, static_cast<int64_t>(size)};
}

// Freed memory may be reused at once on its own stream. Only `record_stream` makes the allocator wait for another.
inline void check_freeing(const Allocation& allocation) {
  for (const Access& access : allocation.accesses.running) {
    bool is_safe = access.precedes(allocation.stream);
    for (const Stream* stream : allocation.recorded_streams) is_safe |= access.precedes(stream);
    if (!is_safe && late_error.empty())
      late_error = c10::str(
          "Missing record_stream: a tensor of ", allocation.size, " bytes from ", allocation.stream->name,
          " was freed while ", access.described(), " may still be running. Call record_stream(), or make the "
          "tensor's own stream wait before it is freed.");
  }
}

inline void free_allocation(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  Lock lock(state_mutex);
  (allocation->card ? device_allocations : pinned_allocations).erase(allocation->data);
  if (allocation->card) {
    check_freeing(*allocation);
    allocation->card->bytes.decrease(allocation->size);
    allocation->card->allocations.decrease(1);
  }
  free(allocation->data);
}

// It caches and rounds nothing, so its statistics are the exact bytes of the tensors.
struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    use_driver();
    c10::Device device(c10::kCUDA, current_card);
    if (!size) return {nullptr, device};
    Card& own = card(current_card);
    Lock lock(state_mutex);
    auto allowed = static_cast<int64_t>(own.capacity * own.fraction);
    TORCH_CHECK_WITH(
        OutOfMemoryError, own.bytes.current + static_cast<int64_t>(size) <= allowed,
        "CUDA out of memory. Tried to allocate ", size, " bytes. GPU ", int(current_card), " allows ", allowed,
        " bytes, of which ", own.bytes.current, " are allocated.");
    Allocation* allocation = new_allocation(size);
    own.bytes.increase(size);
    own.allocations.increase(1);
    allocation->card = &own;
    const Stream* stream = allocation->stream = &current_stream(current_card);
    // Kernels that are already queued on this stream may be using the same memory for a tensor that has been freed.
    auto begin = reinterpret_cast<int64_t>(allocation->data);
    allocation->accesses.running.push_back(
        {"the memory's previous owner", {begin, begin + allocation->size}, true, stream, stream->clock.of(stream)});
    device_allocations[allocation->data] = allocation;
    return {allocation->data, allocation, &free_allocation, device};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock(state_mutex);
    if (Allocation* allocation = allocation_at(device_allocations, pointer.get()))
      allocation->recorded_streams.insert(&stream_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats all;
    all.allocated_bytes[0] = all.reserved_bytes[0] = all.active_bytes[0] = all.requested_bytes[0] = card(index).bytes;
    all.allocation[0] = all.active[0] = card(index).allocations;
    return all;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    card(index).bytes.reset_accumulated();
    card(index).allocations.reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    card(index).bytes.reset_peak();
    card(index).allocations.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    return {std::max<int64_t>(card(index).capacity - card(index).bytes.current, 0), card(index).capacity};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

// Pinned memory may be freed during a copy, since torch's allocator does not reuse it until the copy has ended.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use_driver();
    Allocation* allocation = new_allocation(size);
    Lock lock(state_mutex);
    pinned_allocations[allocation->data] = allocation;
    return {allocation->data, allocation, &free_allocation, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;
REGISTER_ALLOCATOR(c10::kCUDA, &device_allocator)

inline bool is_pinned(const void* pointer) {
  Lock lock(state_mutex);
  return allocation_at(pinned_allocations, pointer);
}

}  // namespace fake_cuda
