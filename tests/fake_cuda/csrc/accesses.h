// The reads and writes of one allocation that may still be running, and the races between them.
#pragma once

#include <memory>
#include <vector>

#include "streams.h"

namespace fake_cuda {

// Addresses from `begin` to `end`. With a `period`, only the first `width` bytes of each period count, as in some
// columns of a matrix.
struct Bytes {
  int64_t begin, end, period = 0, width = 0;

  bool overlaps(const Bytes& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (!period || period != other.period) return true;
    int64_t shift = ((other.begin - begin) % period + period) % period;
    return shift < width || shift + other.width > period;
  }

  bool covers(const Bytes& other) const {
    bool has_its_gaps = !period || (begin == other.begin && period == other.period && other.width <= width);
    return begin <= other.begin && other.end <= end && has_its_gaps;
  }
};

// A write whose data is not in place yet: that of a collective, or of a copy to pinned memory.
struct LateWrite {
  std::atomic<bool> is_done = false;
  virtual void complete() = 0;  // It may block, so it runs without `state_mutex`.
  virtual ~LateWrite() = default;
};
using LateWrites = std::vector<std::shared_ptr<LateWrite>>;

struct Access {
  std::string operation;
  Bytes bytes;
  bool writes;
  const Stream* stream;  // null for the host
  int64_t kernel;
  std::shared_ptr<LateWrite> late_write;

  // Whether it ends before the next kernel of `other` begins. Without a stream, whether the host has seen it end.
  bool precedes(const Stream* other) const {
    return kernel <= host_clock.of(stream) || (other && kernel <= other->clock.of(stream));
  }

  bool is_late() const { return late_write && !late_write->is_done; }

  std::string described() const {
    return c10::str(writes ? "a write" : "a read", " by ", operation, " on ", stream ? stream->name : "the host");
  }
};

struct Accesses {
  std::vector<Access> running;

  // Raises if the access races with an earlier one. Adds to `needed` the late writes whose data it must see.
  void add(const Access& access, LateWrites& needed) {
    for (const Access& earlier : running) {
      if (!(access.writes || earlier.writes) || !access.bytes.overlaps(earlier.bytes)) continue;
      const char* remedy = !access.stream ? "The host must synchronize with that stream, or with an event, first."
          : earlier.stream->name.starts_with("NCCL") ? "Call wait() on the collective first."
                                                     : "Call wait_stream() or wait_event() first.";
      TORCH_CHECK(
          earlier.precedes(access.stream),
          "Missing wait: ", access.described(), " may overlap ", earlier.described(), ". ", remedy);
      if (earlier.is_late() && earlier.late_write != access.late_write) needed.push_back(earlier.late_write);
    }
    // An earlier access can be forgotten if whatever would race with it also races with the new one.
    std::erase_if(running, [&](const Access& earlier) {
      bool is_replaced = (access.writes || !earlier.writes) && access.bytes.covers(earlier.bytes);
      return !earlier.is_late() && earlier.precedes(is_replaced ? access.stream : nullptr);
    });
    if (access.stream) running.push_back(access);
  }
};

}  // namespace fake_cuda
