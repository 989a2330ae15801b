"""The operators that only a GPU has. They are registered for the CPU, where csrc/kernels.h finds every kernel.

Their temporary tensors are on the host, so they take as little device memory as fused kernels do.
"""

import math
import sys
from types import ModuleType

import torch

_library = torch.library.Library("aten", "IMPL")
_KERNELS = {}


def _kernel(name):
    def add(function):
        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        _KERNELS[name] = run
        return function

    return add


def install() -> None:
    for name, kernel in _KERNELS.items():
        _library.impl(name, kernel, "CPU")
    # bitsandbytes then uses its kernels that are written in torch, since its own for CUDA need a driver.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")


def _wide(tensor):
    """Kernels compute in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Attention:
    """Its dropout mask comes from a seed of its own, so it differs from that of `dropout`, as on a GPU."""

    def __init__(self, query, key, value, bias, p, is_causal, scale, seed):
        self.inputs, self.repeats = (query, key, value), query.shape[1] // key.shape[1]
        self.q = _wide(query)
        self.k, self.v = (_wide(each).repeat_interleave(self.repeats, 1) for each in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        self.log_sums = scores.logsumexp(-1)
        self.weights = torch.ops.aten._safe_softmax(scores, -1)
        self.kept = 1.0
        if p:
            stream = torch.Generator().manual_seed(int(seed))
            self.kept = torch.empty_like(scores).bernoulli_(1 - p, generator=stream) / (1 - p if p < 1 else 1)

    def output(self):
        """With the heads innermost in memory but for the features, as a GPU returns it."""
        output = (self.weights * self.kept) @ self.v
        return output.to(self.inputs[0].dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def gradients(self, grad):
        """Of the query, the key, the value and the bias."""
        grad = _wide(grad)
        of_weights = grad @ self.v.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key, of_value = of_scores.mT @ self.q * self.scale, (self.weights * self.kept).mT @ grad
        shared = [each.unflatten(1, (-1, self.repeats)).sum(2) for each in (of_key, of_value)]
        found = zip((of_scores @ self.k * self.scale, *shared), self.inputs)
        return *(torch.empty_like(like).copy_(each) for each, like in found), of_scores.to(self.inputs[0].dtype)


def _seed(p):
    return torch.randint(2**31, ()) if p else torch.tensor(0)


@_kernel("_scaled_dot_product_flash_attention")
def _flash(query, key, value, p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    attention = _Attention(query, key, value, None, p, is_causal, scale, seed := _seed(p))
    lengths = query.shape[2], key.shape[2]
    state = torch.stack([seed, seed]).view(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return attention.output(), attention.log_sums, None, None, *lengths, *state, query.new_empty(0)


@_kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, query, key, value, *saved, scale=None):
    *_, p, is_causal, state, _ = saved
    return _Attention(query, key, value, None, p, is_causal, scale, state.view(torch.int64)[0]).gradients(grad)[:3]


@_kernel("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, needs_log_sums, p=0.0, is_causal=False, *, scale=None):
    attention = _Attention(query, key, value, bias, p, is_causal, scale, seed := _seed(p))
    length = math.ceil(query.shape[2] / 32) * 32 if needs_log_sums else 0
    log_sums = torch.nn.functional.pad(attention.log_sums, (0, length - query.shape[2]))
    return attention.output(), log_sums, seed, torch.tensor(0)


@_kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(grad, query, key, value, bias, _, __, seed, ___, p, wanted, is_causal=False, *, scale=None):
    gradients = _Attention(query, key, value, bias, p, is_causal, scale, seed).gradients(grad)
    return *gradients[:3], gradients[3] if wanted[3] else None


def _channels(tensor):
    """A row for each channel."""
    return _wide(tensor).transpose(0, 1).flatten(1)


def _per_channel(vector, like):
    return vector.view(-1, *[1] * (like.ndim - 2))


@_kernel("batch_norm_stats")
def _batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_channels(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_gather_stats_with_counts")
def _batch_norm_gather_stats(x, means, inverse_deviations, running_mean, running_variance, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    variances = torch.where(shares > 0, inverse_deviations**-2 - eps, 0)
    variance = ((variances + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_elemt")
def _batch_norm_elements(x, weight, bias, mean, inverse_deviation, eps):
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    y = (x - _per_channel(mean, x)) * _per_channel(factor, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


@_kernel("batch_norm_backward_reduce")
def _batch_norm_backward_sums(grad, x, mean, inverse_deviation, weight, *wanted):
    sums, products = _channels(grad).sum(1), (_channels(grad) * (_channels(x) - mean[:, None])).sum(1)
    dtype = sums.dtype if weight is None else weight.dtype
    return sums, products, (products * inverse_deviation).to(dtype), sums.to(dtype, copy=True)


@_kernel("batch_norm_backward_elemt")
def _batch_norm_backward_elements(grad, x, mean, inverse_deviation, weight, sums, products, counts):
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    slope, offset = products * inverse_deviation**2 / counts.sum(), sums / counts.sum()
    centred = grad - _per_channel(offset, x) - (x - _per_channel(mean, x)) * _per_channel(slope, x)
    return (centred * _per_channel(factor, x)).to(x.dtype)


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


@_kernel("_thnn_fused_lstm_cell")
def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)).chunk(4, 1)
    gates = i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat(gates, 1)


@_kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(of_hidden, of_cell, old_cell, cell, gates, has_bias):
    of_hidden, of_cell = (torch.zeros_like(cell) if grad is None else grad for grad in (of_hidden, of_cell))
    (i, f, g, o), squashed = gates.chunk(4, 1), cell.tanh()
    of_cell = of_cell + of_hidden * o * (1 - squashed**2)
    parts = of_cell * g * i * (1 - i), of_cell * old_cell * f * (1 - f), of_cell * i * (1 - g**2)
    of_gates = torch.cat([*parts, of_hidden * squashed * o * (1 - o)], 1)
    return of_gates, of_cell * f, of_gates.sum(0) if has_bias else None


@_kernel("_thnn_fused_gru_cell")
def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


@_kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad, saved, has_bias):
    r, z, n, hidden, hidden_n = saved.chunk(5, 1)
    of_n = grad * (1 - z) * (1 - n**2)
    of_r, of_z = of_n * hidden_n * r * (1 - r), grad * (hidden - n) * z * (1 - z)
    of_gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return *of_gates, grad * z, *(each.sum(0) if has_bias else None for each in of_gates)
