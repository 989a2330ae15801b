// A card's random generator. It holds a CPU generator, from which the CPU kernels draw.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include "driver.h"

namespace fake_cuda {

struct Generator : c10::GeneratorImpl {
  // With the same seed a card must draw other numbers than the CPU, or code that used the wrong one would pass.
  static constexpr uint64_t SALT = 0x9e3779b9;
  at::Generator cpu = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ SALT);

  explicit Generator(c10::DeviceIndex card)
      : c10::GeneratorImpl({c10::kCUDA, card}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return cpu.current_seed() ^ SALT; }
  uint64_t seed() override { return cpu.seed() ^ SALT; }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  void set_offset(uint64_t) override { get_offset(); }
  uint64_t get_offset() const override { TORCH_CHECK(false, "The stand-in's generator has no Philox offset."); }

  Generator* clone_impl() const override {
    auto copy = new Generator(device().index());
    copy->cpu = cpu.clone();
    return copy;
  }
};

inline at::Generator* const default_generators = new at::Generator[MOST_CARDS];

inline at::Generator cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<Generator>()->cpu;
}

// While it lives, CPU kernels that are given no generator draw from the current card's.
struct DrawFromCard {
  at::Generator host = at::detail::getDefaultCPUGenerator(), card = cpu_generator_of(default_generators[current_card]);

  DrawFromCard() { swap(); }
  ~DrawFromCard() { swap(); }

  void swap() {
    auto state = host.get_state();
    host.set_state(card.get_state());
    card.set_state(state);
  }
};

}  // namespace fake_cuda
