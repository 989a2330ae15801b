// Which work is certain to have ended before which other work.
//
// The stand-in runs each kernel at once, but pretends that it ends as late as CUDA allows. Each stream numbers its
// kernels, and has a vector clock: for every stream, the last kernel that it has waited for. The host has one too.
// All functions here need `state_mutex`.
#pragma once

#include <c10/core/Stream.h>

#include <map>

#include "driver.h"

namespace fake_cuda {

struct Stream;

struct Clock {
  std::map<const Stream*, int64_t> kernels;

  int64_t of(const Stream* stream) const {
    auto found = kernels.find(stream);
    return found == kernels.end() ? 0 : found->second;
  }

  void wait_for(const Clock& other) {
    for (auto [stream, kernel] : other.kernels) kernels[stream] = std::max(of(stream), kernel);
  }

  bool has_waited_for(const Clock& other) const {
    for (auto [stream, kernel] : other.kernels)
      if (of(stream) < kernel) return false;
    return true;
  }
};

struct Stream {
  c10::DeviceIndex card;
  std::string name;
  Clock clock;

  void launch_kernel() { clock.kernels[this]++; }
};

// Globals are never destroyed, since tensors may be freed after the destructors of this library have run.
inline Clock& host_clock = *new Clock;
inline auto& all_streams = *new std::map<std::pair<c10::DeviceIndex, std::string>, Stream>;
inline thread_local c10::StreamId current_stream_ids[MOST_CARDS] = {};

inline Stream& named_stream(c10::DeviceIndex card, const std::string& name) {
  auto [place, is_new] = all_streams.try_emplace({card, name});
  if (is_new) place->second = Stream{card, c10::str(name, " of cuda:", int(card))};
  return place->second;
}

inline Stream& stream_of(c10::DeviceIndex card, c10::StreamId id) {
  return named_stream(card, id ? "stream " + std::to_string(id) : "the default stream");
}

inline Stream& stream_of(const c10::Stream& stream) { return stream_of(stream.device_index(), stream.id()); }

inline Stream& current_stream(c10::DeviceIndex card) { return stream_of(card, current_stream_ids[card]); }

}  // namespace fake_cuda
