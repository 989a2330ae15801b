// The state of the process as a whole: its cards, whether it may use them, and the errors that wait to be raised.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

namespace fake_cuda {

constexpr int MOST_CARDS = 16;

inline int64_t setting(const char* name, int64_t otherwise) {
  const char* text = getenv(name);
  return text ? static_cast<int64_t>(atof(text)) : otherwise;
}

inline int card_count() {
  static const int count = std::min<int>(setting("FAKE_CUDA_CARDS", 1), MOST_CARDS);
  return count;
}

inline thread_local c10::DeviceIndex current_card = 0;

// An index of -1 means the current card.
inline c10::DeviceIndex checked_card(int index) {
  TORCH_CHECK(index < card_count(), "CUDA error: invalid device ordinal ", index);
  return index < 0 ? current_card : index;
}

// One lock guards all streams and allocations. Its holder must not call Python or free a tensor.
inline std::mutex state_mutex;
using Lock = std::lock_guard<std::mutex>;
inline const int fork_handlers =
    pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });

// The first process to use a card owns the driver, and its forks cannot use any.
inline std::atomic<pid_t> driver_process = 0;

inline bool is_forked() { return driver_process && driver_process != getpid(); }

inline void use_driver() {
  TORCH_CHECK(!is_forked(), "Cannot re-initialize CUDA in forked subprocess.");
  driver_process = getpid();
}

// A destructor cannot throw, so an error that it finds is raised by the next kernel or synchronisation.
inline std::string& late_error = *new std::string;

inline void raise_late_error() {
  Lock lock(state_mutex);
  std::string error = std::exchange(late_error, "");
  TORCH_CHECK(error.empty(), error);
}

// Python keeps the logs, since it knows the line that is running.
using SynchronisationListener = void (*)(const char* cause);
using CollectiveListener = void (*)(const char* name, const char* device, const char* dtype, int64_t bytes, int ranks);
inline SynchronisationListener synchronisation_listener = nullptr;
inline CollectiveListener collective_listener = nullptr;

}  // namespace fake_cuda
