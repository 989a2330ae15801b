// Collectives on device tensors. The process group's backend, which is gloo for "nccl", works on copies on the host.
//
// As with NCCL, a collective runs on a stream of its group, after the work that the current stream has so far, and
// `wait` makes the current stream wait for it. Unlike NCCL's, that `wait` also blocks the host.
#pragma once

#include <condition_variable>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace fake_cuda {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// These guard and announce the ends of collectives and the aborts of groups.
inline std::mutex& progress_mutex = *new std::mutex;
inline std::condition_variable& progress = *new std::condition_variable;
// The weak pointers keep later groups from getting the same addresses.
inline auto& aborted_groups = *new std::map<const void*, c10::weak_intrusive_ptr<c10d::ProcessGroup>>;

// NCCL's abort releases whoever waits, and gloo's does not.
inline void abort_group(const Group& group) {
  Lock lock(progress_mutex);
  aborted_groups.emplace(group.get(), group);
  progress.notify_all();
}

// A collective from its start until its results are on the device.
struct Collective : LateWrite {
  const void* group;
  c10::DeviceIndex card;
  Clock end;
  std::vector<Tensor> kept;  // NCCL keeps the tensors alive until `wait`
  std::vector<std::pair<Tensor, Tensor>> outputs;  // on the device, and on the host
  bool has_arrived = false;
  std::exception_ptr error;

  void complete() override {
    std::unique_lock lock(progress_mutex);
    progress.wait(lock, [&] { return has_arrived || aborted_groups.count(group); });
    auto results = std::exchange(outputs, {});
    bool is_aborted = aborted_groups.count(group);
    lock.unlock();
    is_done = true;
    if (!is_aborted && error) std::rethrow_exception(error);
    InsideKernel inside;
    for (auto& [on_device, on_host] : results)
      if (!is_aborted) host_view(on_device).copy_(on_host);
  }
};

// gloo's `wait` cannot be interrupted, so a thread does the waiting.
inline void await_in_background(c10::intrusive_ptr<c10d::Work> work, std::weak_ptr<Collective> waiting) {
  std::thread([work = std::move(work), waiting]() mutable {
    std::exception_ptr error;
    try {
      if (work) work->wait();
    } catch (...) {
      error = std::current_exception();
    }
    work.reset();
    auto collective = waiting.lock();
    Lock lock(progress_mutex);
    if (collective) std::tie(collective->has_arrived, collective->error) = std::pair(true, error);
    progress.notify_all();
  }).detach();
}

struct Work : c10d::Work {
  std::shared_ptr<Collective> collective;
  std::vector<Tensor> results;
  bool is_barrier = false;

  bool wait(std::chrono::milliseconds) override {
    collective->complete();
    {
      Lock lock(state_mutex);
      current_stream(collective->card).clock.wait_for(collective->end);
    }
    collective->kept.clear();
    if (is_barrier) synchronise_current_stream(collective->card, "barrier");
    return true;
  }

  bool isCompleted() override {
    {
      Lock lock(progress_mutex);
      if (!collective->has_arrived) return false;
    }
    return has_ended(collective->end);
  }

  std::vector<Tensor> result() override { return results; }

  // DistributedDataParallel asks for this. The stand-in waits at once, so it finds no race behind a future.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results);
    return future;
  }
};

// One call of an operator of c10d. Its tensors come first, and the first of those arguments is the output.
class CollectiveCall {
 public:
  CollectiveCall(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op(op), stack(stack), name(name_of(op)) {
    for (size_t i = 0; i < *op.schema().argumentIndexWithName("process_group"); i++) {
      auto& found = tensors.emplace_back();
      map_tensors(argument(i), [&](const Tensor& tensor) { return found.emplace_back(tensor); });
    }
    group = argument(tensors.size()).toCustomClass<c10d::ProcessGroup>();
    bool is_source = name == "broadcast_" && argument(2).toInt() == group->getRank();
    writes = !is_source && !is_among(name, "send barrier");
  }

  void run(c10::DispatchKeySet keys) {
    const Tensor& any = tensors.back().empty() ? tensors.front().at(0) : tensors.back()[0];
    log(any);
    if (any.is_cuda()) return run_on_card(keys, any.device().index());
    for (size_t i = 0; i < tensors.size(); i++)
      for (const Tensor& tensor : tensors[i])
        if (tensor.is_cpu()) Launch{name}.uses(tensor, writes && i == 0);
    op.redispatchBoxed(keys, &stack);
  }

 private:
  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  const std::string name;
  std::vector<std::vector<Tensor>> tensors;  // by argument
  Group group;
  bool writes;

  c10::IValue& argument(size_t i) { return stack[stack.size() - op.schema().arguments().size() + i]; }

  void log(const Tensor& any) {
    int64_t most = 0;
    for (auto& list : tensors) {
      int64_t bytes = 0;
      for (const Tensor& tensor : list) bytes += tensor.numel() * tensor.element_size();
      most = std::max(most, bytes);
    }
    std::string dtype = "torch." + std::string(c10::getDtypeNames(any.scalar_type()).first);
    if (collective_listener && !any.is_meta())
      collective_listener(name.c_str(), any.is_cuda() ? "cuda" : "cpu", dtype.c_str(), most, group->getSize());
  }

  // Real NCCL would open a second communicator for another card, or hang.
  void check(c10::DeviceIndex card) {
    auto own = group->getBoundDeviceId().value_or(c10::Device(c10::kCUDA, card));
    for (size_t i = 0; i < tensors.size(); i++)
      for (const Tensor& tensor : tensors[i]) {
        TORCH_CHECK(
            tensor.device() == own, "Tensor found on device ", tensor.device(), " but backend constrained to ", own);
        bool is_copied = argument(i).isList() && !argument(i).isTensorList();  // as the list of `all_gather` is
        TORCH_CHECK_VALUE(
            is_copied || tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
      }
    Lock lock(progress_mutex);
    TORCH_CHECK_WITH(DistBackendError, !aborted_groups.count(group.get()), "NCCL communicator was aborted.");
  }

  Launch launch_on_the_groups_stream(Collective& collective) {
    use_driver();
    raise_late_error();
    Lock lock(state_mutex);
    Stream& stream = named_stream(collective.card, "NCCL's stream for group " + group->getGroupName());
    stream.clock.wait_for(current_stream(collective.card).clock);
    stream.launch_kernel();
    collective.end = stream.clock;
    return {name, &stream};
  }

  void run_on_card(c10::DispatchKeySet keys, c10::DeviceIndex card) {
    check(card);
    c10::InferenceMode ordinary_tensors(false);  // Other threads write to the copies.
    InsideKernel inside;
    auto collective = std::make_shared<Collective>();
    collective->group = group.get();
    collective->card = card;
    Launch launch = launch_on_the_groups_stream(*collective);
    c10::IValue output = argument(0);
    for (size_t i = tensors.size(); i-- > 0;)  // The inputs come first, since they may be parts of the output.
      argument(i) = map_tensors(argument(i), [&](const Tensor& tensor) {
        bool is_output = writes && i == 0;
        launch.uses(tensor, is_output, is_output ? collective : nullptr);
        Tensor copy = host_view(tensor).clone();
        collective->kept.push_back(tensor);
        if (is_output) collective->outputs.emplace_back(tensor, copy);
        // NCCL ignores the shapes of these, and gloo does not.
        return is_among(name, "_allgather_base_ _reduce_scatter_base_") ? copy.as_strided(copy.numel(), 1) : copy;
      });
    op.redispatchBoxed(keys, &stack);  // The keys still select the group's backend for "cuda".

    await_in_background(stack.back().toCustomClass<c10d::Work>(), collective);
    auto work = c10::make_intrusive<Work>();
    work->collective = collective;
    work->results = tensors[0];
    work->is_barrier = name == "barrier";
    stack.back() = c10::intrusive_ptr<c10d::Work>(work);
    if (op.schema().returns().size() == 2) stack[stack.size() - 2] = output;
  }
};

inline void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  CollectiveCall(op, *stack).run(below_backend_select(keys));
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const auto& op : operators_of("c10d::"))
    if (op.schema().argumentIndexWithName("process_group"))
      library.impl(toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}

}  // namespace fake_cuda
