"""The stand-in itself: its cards, memory and operators follow CUDA's rules."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fake_cuda import cards, log
from ranks import alone, errors
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.cuda


def test_devices_cannot_be_mixed():
    x = torch.ones(3, device="cuda:1")
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]
    for wrong in (lambda: x + torch.ones(3), lambda: x + x.to("cuda:0"), lambda: torch.tensor(1.0).add_(x[0])):
        with pytest.raises(RuntimeError, match="on the same device"):
            wrong()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("cuda:4")


def test_a_fork_can_use_the_device_only_if_its_parent_has_not():
    assert not torch.cuda.is_initialized() and alone(lambda: torch.empty(1, device="cuda")).isnan()
    torch.empty(1, device="cuda")
    assert torch.cuda.is_initialized() and "forked subprocess" in errors(1, lambda: torch.ones(1).cuda())[0]


def test_each_card_draws_from_its_own_generator():
    host, first, second = torch.rand(4), torch.rand(4, device="cuda:0").cpu(), torch.rand(4, device="cuda:1").cpu()
    assert torch.equal(first, second) and not torch.equal(first, host)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).cpu(), first)
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


def test_a_card_runs_out_of_memory():
    cards.set_capacity(1000)
    x = torch.ones(100, device="cuda:1")
    assert torch.cuda.mem_get_info(1) == (200, 1000) and torch.cuda.get_device_properties(1).total_memory == 1000
    assert (torch.cuda.memory_allocated(1), torch.cuda.memory_allocated(0)) == (800, 0)
    for too_much in (x.clone, x.sin, lambda: x.resize_(200), lambda: x.untyped_storage().resize_(1600)):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            too_much()
    assert x.to("cuda:0").sum() == 100
    x.untyped_storage().resize_(0)
    assert (torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)) == (0, 800)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.sum()
    torch.cuda.set_per_process_memory_fraction(0.5, 1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(100, device="cuda:1")


def test_synchronisations_are_logged_with_their_lines():
    x, pinned = torch.ones(3, device="cuda"), torch.ones(3).pin_memory()
    x[x > 0] = 2
    pinned.copy_(x.add_(pinned.to("cuda", non_blocking=True)), non_blocking=True)
    assert not log.synchronisations
    x.sum().item(), x[x > 0], x.cpu(), torch.tensor(1, device="cuda"), torch.cuda.synchronize()
    causes = ["_local_scalar_dense", "index", "copy to the host", "copy to the device", "synchronize"]
    assert [each.cause for each in log.synchronisations] == causes
    assert all("test_fake_device.py" in each.place for each in log.synchronisations)


def test_tensors_are_saved_loaded_and_copied_with_their_card():
    x = torch.arange(6.0, device="cuda:1")
    torch.save([x, x[2:]], stored := io.BytesIO())
    for whole, part in (torch.load(io.BytesIO(stored.getvalue())), copy.deepcopy([x, x[2:]])):
        assert whole.device == x.device and torch.equal(whole, x) and part.data_ptr() == whole[2:].data_ptr()
    assert torch.load(io.BytesIO(stored.getvalue()), "cuda:2")[0].device.index == 2
    assert torch.UntypedStorage([1, 2], device="cuda:3").resize_(8).cpu().tolist()[:2] == [1, 2]


def output_and_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    return [each.cpu() for each in (output, *torch.autograd.grad((output * weights).sum(), inputs))]


def test_kernels_take_the_dtypes_that_a_gpus_take():
    x, softmax = torch.randn(3, 5).half(), partial(F.log_softmax, dim=1, dtype=torch.float32)
    torch.testing.assert_close(output_and_gradients(softmax, x.cuda()), output_and_gradients(softmax, x))
    counts = torch.histc(torch.tensor([0, 2, 2], device="cuda"), bins=3, min=0, max=2)
    assert counts.dtype == torch.int64 and counts.tolist() == [1, 0, 2]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, partial(nn.Conv1d, kernel_size=2, groups=3)])
def test_layers_with_kernels_of_their_own_match_the_cpus(kind):
    layer, x = kind(3, 6), torch.randn(4, 3, 3)
    on_card = copy.deepcopy(layer).cuda()
    got = output_and_gradients(lambda x: on_card(x)[0], x.cuda())
    torch.testing.assert_close(got, output_and_gradients(lambda x: layer(x)[0], x))


@pytest.mark.parametrize(
    ("dtype", "key_heads", "has_mask", "kernel"),
    [(torch.float16, 2, False, "Flash"), (torch.float32, 4, True, "Efficient"), (torch.float64, 4, False, "")],
)
def test_attention_takes_the_kernel_that_a_gpu_takes(dtype, key_heads, has_mask, kernel):
    shapes = [(2, 4, 5, 8), (2, key_heads, 5, 8), (2, key_heads, 5, 8), (2, 1, 5, 5)][: 3 + has_mask]
    inputs = [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
    attend = partial(F.scaled_dot_product_attention, is_causal=not has_mask, enable_gqa=key_heads < 4)
    assert attend(*inputs).grad_fn.name().startswith(f"ScaledDotProduct{kernel}") == bool(kernel)
    with sdpa_kernel(SDPBackend.MATH):
        want = output_and_gradients(attend, *inputs)
    torch.testing.assert_close(output_and_gradients(attend, *inputs), want)

    # The output is linear in the values, so this holds only if the backward pass uses the forward pass's mask.
    output = attend(*inputs, dropout_p=0.5)
    (gradient,) = torch.autograd.grad(output.sum(), inputs[2])
    torch.testing.assert_close((gradient * inputs[2]).sum(), output.sum(), atol=0.05, rtol=0)
    assert not torch.allclose(output, attend(*inputs, dropout_p=0.5))


def test_sparse_gradients_match_the_cpus():
    def trained(table):
        optimizer = torch.optim.SparseAdam(table.parameters())
        for rows in ([1, 1, 3], [0, 3]):
            table(torch.tensor(rows, device=table.weight.device)).sin().sum().backward()
        optimizer.step()
        assert table.weight.grad.device == table.weight.device
        return table.weight.cpu(), table.weight.grad.cpu().to_dense()

    table = nn.Embedding(5, 3, sparse=True)
    torch.testing.assert_close(trained(copy.deepcopy(table).cuda()), trained(table))
