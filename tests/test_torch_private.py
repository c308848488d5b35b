"""What is used of torch and is not public. If one of these fails on a new torch, mend `quivers/torch_private.py`."""

import re

import pytest
import torch
from torch import nn
from torch.optim import optimizer

from quivers import torch_private

from support.truth import ROOT


def test_no_other_file_uses_private_parts():
    private = re.compile(r'\b(torch|forward_ad)(\.\w+)*\._(?!_|dynamo")|\._\w*_hooks\b|from torch\S* import _')
    files = (ROOT / "src" / "quivers").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["torch_private.py"]


def test_transforms_and_their_tensors_are_noticed():
    seen, x = [], torch.ones(2, requires_grad=True)

    def look(x):
        seen.append((torch_private.is_transformed(), torch_private.is_wrapped(x)))
        return x.sum()

    for function in (look, torch.func.grad(look), torch.vmap(look)):
        function(x)
    assert seen == [(False, False), (True, True), (True, True)]
    (y := 2 * x).register_hook(lambda adjoint: seen.append(torch_private.is_wrapped(adjoint)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen[-1] is True


def test_forward_mode_can_be_turned_on_within_jvp():
    class Exp(torch.autograd.Function):
        forward, generate_vmap_rule = staticmethod(lambda x: x.exp()), True
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_forward(output))

        @staticmethod
        def jvp(ctx, tangent):
            with torch_private.in_forward_mode():
                return tangent * torch.autograd.forward_ad.unpack_dual(ctx.saved_tensors[0]).primal

    assert torch.func.jacfwd(torch.func.jacfwd(Exp.apply))(torch.tensor(0.0)) == 1.0


def test_mapping_over_draws_is_vmap():
    def function(x, shared):
        return (x - x.mean(0)) @ shared + torch.rand(())

    x, shared = torch.randn(4, 3, 2), torch.randn(1, 2)
    with torch.random.fork_rng():
        expected = torch.vmap(function, (0, None), randomness="different")(x, shared[0])
    assert torch.equal(torch_private.mapped_over_draws(function, 4, [x, shared]), expected)
    with pytest.raises(RuntimeError):
        torch_private.mapped_over_draws(lambda x: x * x.item(), 4, [torch.ones(4)])
    assert not torch_private.is_transformed()


def test_backward_is_autograds():
    a, b, adjoint = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), torch.ones(2).double()
    torch_private.backward([3 * a * b], [adjoint], [a])
    assert (a.grad.tolist(), b.grad) == ([3, 3], None)
    torch_private.backward([a + 5 * b], [adjoint])
    assert (a.grad.tolist(), b.grad.tolist()) == ([4, 4], [5, 5])


def test_every_kind_of_hook_is_noticed():
    module = nn.Linear(1, 1)
    optim = torch.optim.SGD(module.parameters())
    registers = {
        module: [module.register_forward_pre_hook, module.register_forward_hook, module.register_full_backward_hook],
        module.bias: [module.bias.register_hook, module.bias.register_post_accumulate_grad_hook],
        optim: [
            *(optim.register_step_pre_hook, optim.register_step_post_hook),
            *(optimizer.register_optimizer_step_pre_hook, optimizer.register_optimizer_step_post_hook),
        ],
    }
    for owner, kinds in registers.items():
        for register in kinds:
            with register(print):
                assert torch_private.has_hooks(owner), register
            assert not torch_private.has_hooks(owner), register
    with module.register_forward_pre_hook(print), module.register_forward_hook(repr):
        assert [[*table.values()] for table in torch_private.forward_hooks(module)] == [[print], [repr]]


def test_a_modules_parts_and_gradients():
    shared = nn.Linear(2, 2, bias=False)
    net = nn.Sequential(shared, nn.Sequential(nn.BatchNorm1d(2), shared))
    assert sorted(map(id, torch_private.parts_of(net))) == sorted(map(id, net.modules()))
    assert [*net[1][0]._buffers] == [name for name, _ in net[1][0].named_buffers()]
    net(torch.randn(3, 2)).sum().backward()
    torch_private.clear_gradients(net)
    assert [x.grad for x in net.parameters()] == [None] * 3
