// Which kernel `scaled_dot_product_attention` takes, by the main rules of a GPU. ../kernels.py has the fused ones.
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "tensors.h"

namespace fake_cuda {

inline int64_t choose_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask, double /*dropout*/,
    bool is_causal, std::optional<double> /*scale*/, bool enable_gqa) {
  auto& settings = at::globalContext();
  auto choice = at::SDPBackend::math;
  bool can_fuse = query.scalar_type() != at::kDouble;
  for (const Tensor& each : {query, key, value})
    can_fuse = can_fuse && each.dim() == 4 && each.sym_numel() > 0 && each.sym_stride(3) == 1 &&
        each.sym_size(0) == query.sym_size(0) && each.dtype() == query.dtype();
  if (can_fuse && key.sym_size(1) == value.sym_size(1)) {
    bool has_same_heads = query.sym_size(1) == key.sym_size(1);
    int64_t alignment = 16 / query.element_size();
    if (settings.userEnabledFlashSDP() && query.element_size() == 2 && !mask && (has_same_heads || enable_gqa) &&
        query.sym_size(3) == value.sym_size(3) && query.sym_size(3) <= 256 &&
        (!is_causal || query.sym_size(2) == key.sym_size(2)))
      choice = at::SDPBackend::flash_attention;
    else if (
        settings.userEnabledMemEfficientSDP() && has_same_heads && query.sym_size(3) % alignment == 0 &&
        value.sym_size(3) % alignment == 0)
      choice = at::SDPBackend::efficient_attention;
  }
  TORCH_CHECK(choice != at::SDPBackend::math || settings.userEnabledMathSDP(), "No available kernel.");
  return static_cast<int64_t>(choice);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  library.impl("_fused_sdp_choice", choose_attention);
}

}  // namespace fake_cuda
