// Copies on a card, between cards, and between a card and the host.
#pragma once

#include "tensors.h"

namespace fake_cuda {

// Its destination holds NaN until the host has waited, for readers that are no operators, such as `tolist` and NumPy.
struct CopyToPinnedMemory : LateWrite {
  Tensor destination, data;

  void start(const Tensor& to, const Tensor& from) {
    destination = host_view(to);
    data = at::empty_like(destination).copy_(from);
    Tensor ones = at::empty({}, data.options());
    memset(ones.mutable_data_ptr(), 0xff, ones.nbytes());
    destination.copy_(ones);
  }

  void complete() override {
    InsideKernel inside;
    if (!is_done.exchange(true) && data.defined()) destination.copy_(std::exchange(data, {}));
  }
};

inline void make_wait(c10::DeviceIndex waiting, c10::DeviceIndex awaited) {
  Lock lock(state_mutex);
  current_stream(waiting).clock.wait_for(current_stream(awaited).clock);
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || !to.numel()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  InsideKernel inside;
  c10::DeviceIndex card = (from.is_cuda() ? from : to).device().index();
  // torch orders a copy between two cards with the current streams of both.
  bool joins_cards = to.is_cuda() && to.device().index() != card;
  if (joins_cards) make_wait(card, to.device().index());
  // A copy to pageable memory blocks the host whatever it asks for. One from there is staged, and need not.
  bool involves_host = to.is_cpu() || from.is_cpu();
  bool blocks = involves_host && (!non_blocking || (to.is_cpu() && !is_pinned(to.storage().data())));
  auto late = to.is_cpu() && !blocks ? std::make_shared<CopyToPinnedMemory>() : nullptr;

  Launch launch = Launch::on_card(card, "copy_");
  launch.uses(from, false);
  launch.uses(to, true, late);
  Tensor source = from._is_zerotensor() ? at::zeros({}, from.dtype()) : host_view(from);
  if (late) late->start(to, source);
  else host_view(to).copy_(source);

  if (joins_cards) make_wait(to.device().index(), card);
  if (blocks) synchronise_current_stream(card, to.is_cpu() ? "copy to the host" : "copy to the device");
  return to;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("copy_", copy); }

}  // namespace fake_cuda
