"""Faults in how a network is run: again for a checkpoint, in the wrong mode, or as its own copy."""

import copy
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.audit.generalisation.kit import adam, batches, mlp, mse, noise


def _step(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


def _with_dropout():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.3))


def a_reentrant_checkpoint_redraws_dropout(fault):
    stem, block = mlp(), _with_dropout()
    opt = adam(stem, block)
    for x in batches(6):
        y = checkpoint(block, stem(x), use_reentrant=True, preserve_rng_state=not fault)  # expect: recompute
        _step(opt, mse(y, x))
    return stem, block


def a_checkpoint_ends_in_dropout(fault):
    block = _with_dropout()
    opt = adam(block)
    for x in batches(6):
        y = checkpoint(block, x, use_reentrant=False, preserve_rng_state=not fault)  # expect: recompute
        _step(opt, mse(y, x))
    return block


def a_checkpoint_closes_over_the_loop_variable(fault):
    layers = nn.ModuleList([mlp(), mlp()])
    opt = adam(layers)
    for x in batches(6):
        y = x
        for layer in layers:
            late = lambda h: layer(h)  # noqa: B023, E731
            y = checkpoint(late if fault else layer, y, use_reentrant=False)  # expect: recompute
        _step(opt, mse(y, x))
    return layers


def a_checkpoint_draws_from_pythons_generator(fault):
    net = mlp()
    opt = adam(net)

    def block(h, gain):
        return net(h * (random.random() if fault else gain))

    for x in batches(6):
        _step(opt, mse(checkpoint(block, x, random.random(), use_reentrant=False), x))  # expect: recompute
    return net


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, recomputed, x):
        ctx.recomputed, ctx.x = recomputed, x
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.recomputed(x)
        return None, None, *torch.autograd.grad(y, x, gradient)


def a_hand_written_checkpoint_forgets_the_random_state(fault):
    net, dropout = mlp(), nn.Dropout(0.3)
    opt = adam(net)
    for x in batches(6):
        run = partial(_Recompute.apply, dropout) if fault else partial(checkpoint, use_reentrant=True)
        y = run(dropout, net(x))  # expect: recompute
        _step(opt, mse(y, x))
    return net


def a_function_differentiates_a_surrogate():
    net = mlp()
    opt = adam(net)
    for x in batches(6):
        _step(opt, mse(_Recompute.apply(torch.sign, torch.tanh, net(x)), x))
    return net


def checkpoints_round_batch_norm_attention_and_a_selective_policy():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2)
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(inplace=True), layer)
    last = mlp()
    opt = adam(net, last)
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    for x in batches(4):
        with torch.autocast("cpu", torch.bfloat16):
            y = checkpoint(net, checkpoint(net, x, use_reentrant=False), use_reentrant=True)
        _step(opt, mse(checkpoint(last, y.float(), use_reentrant=False, context_fn=selective), x))
    return net, last


def a_late_validation_leaves_batch_norm_in_eval_mode(fault):
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
    opt = adam(net)
    for step, x in enumerate(batches(146)):
        _step(opt, mse(net(x), x))
        if step == 140:
            net.train(False)  # expect: eval-mode
            mse(net(noise()), 0).item()
            if not fault:
                net.train()
    return net


class _FunctionalDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(F.dropout(x, 0.3, self.training))


def only_one_of_two_networks_is_switched_back(fault):
    encoder, head = _FunctionalDropout(), _with_dropout()
    opt = adam(encoder, head)
    for _ in range(2):
        for net in [head] if fault else [encoder, head]:
            net.train()
        for x in batches(4):
            _step(opt, mse(head(encoder(x)), x))
        encoder.eval(), head.eval()  # expect: eval-mode
        with torch.inference_mode():
            head(encoder(noise()))
    return encoder, head


def the_last_epoch_trains_in_eval_mode_on_purpose():
    net = _with_dropout()
    opt = adam(net)
    for epoch in range(3):
        net.train(epoch < 2)
        for x in batches(4):
            _step(opt, mse(net(x), x))
        net.eval()
        with torch.no_grad():
            net(noise())
    return net


def a_clean_pass_between_the_forward_and_the_backward():
    net = _with_dropout()
    opt = adam(net)
    for x in batches(6):
        y = net.train()(x)
        with torch.no_grad():
            clean = net.eval()(x)
        _step(opt, mse(y, x) + mse(y, clean))
    return net


def _bootstrap(online, target, update, steps=8):
    opt = adam(online)
    for step, state in enumerate(batches(steps)):
        with torch.no_grad():
            wanted = state[:, 0] + 0.9 * target(noise()).amax(1)
        _step(opt, mse(online(state)[:, 0], wanted))
        with torch.no_grad():
            update(step)
    return online, target


def _pairs(target, online):
    return zip(target.parameters(), online.parameters(), strict=True)


def a_shallow_copy_is_averaged_by_hand(fault):
    online = mlp()
    target = copy.copy(online) if fault else copy.deepcopy(online)

    def update(_):
        for old, new in _pairs(target, online):
            old.data.copy_(0.1 * new.data + 0.9 * old.data)  # expect: stale-copy

    return _bootstrap(online, target, update)


def an_average_of_detached_weights(fault):
    net = mlp()
    opt, average = adam(net), [w.detach() if fault else w.detach().clone() for w in net.parameters()]
    for x in batches(6):
        _step(opt, mse(net(x), x))
        torch._foreach_lerp_(average, [w.data for w in net.parameters()], 0.1)  # expect: stale-copy
    return average


def the_best_weights_are_not_copied(fault):
    net = mlp()
    opt, best = adam(net), net.state_dict() if fault else copy.deepcopy(net.state_dict())
    for x in batches(4):
        _step(opt, mse(net(x), x))
    net.load_state_dict(best)  # expect: stale-copy
    return net


def a_sync_shares_the_storage(fault):
    online, target = mlp(), mlp()
    opt = adam(online)
    target.load_state_dict(online.state_dict())
    for step, state in enumerate(batches(8)):
        with torch.no_grad():
            wanted = state[:, 0] + 0.9 * target(noise()).amax(1)  # expect: stale-copy
        _step(opt, mse(online(state)[:, 0], wanted))
        for old, new in _pairs(target, online) if step % 4 == 3 else ():
            old.data = new.data if fault else new.data.clone()
    return online


def a_soft_update_drops_its_result(fault):
    online = mlp()
    target = copy.deepcopy(online)

    def update(_):
        for old, new in _pairs(target, online):
            mixed = 0.9 * old + 0.1 * new  # expect: stale-copy
            if not fault:
                old.copy_(mixed)

    return _bootstrap(online, target, update, steps=12)


def a_target_shares_its_trunk_and_an_average_follows():
    online = mlp()
    target, average = copy.deepcopy(online), AveragedModel(online, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    target[0] = online[0]

    def update(_):
        average.update_parameters(online)
        for old, new in _pairs(target, online):
            old.lerp_(new, 0.1)

    return _bootstrap(online, target, update, steps=20)


def weights_are_decayed_pulled_to_an_anchor_and_edited_through_their_state_dict():
    net = mlp()
    opt, teacher = adam(net), copy.deepcopy(net).requires_grad_(False)
    for x in batches(20):
        _step(opt, mse(net(x)[:, 0], 0.5 * teacher(x)[:, 0] + 0.5 * x[:, 0]))
        for first, weight in _pairs(teacher, net):
            weight.data.add_(weight.data, alpha=-0.01)
            weight.data.sub_(0.01 * weight.data)
            weight.data.copy_(0.99 * weight.data + 0.01 * first)
            weight.data.lerp_(first, 0.01)
        state = net.state_dict()
        for value in state.values():
            value.mul_(0.99)
        net.load_state_dict(state)
    return net


def a_slow_average_is_rounded_away(fault):
    net = mlp()
    opt = adam(net, lr=1e-6)
    average = [weight.detach().to(torch.bfloat16 if fault else torch.float32, copy=True) for weight in net.parameters()]
    for x in batches(12):
        _step(opt, mse(net(x), x))
        for old, new in zip(average, net.parameters(), strict=True):
            old.mul_(1 - 1e-5).add_(new.data, alpha=1e-5)  # expect: stale-copy
    return average


def one_line_runs_both_phases(fault):
    net = _with_dropout()
    opt = adam(net)
    for training in (True, False, True):
        if not (training and fault):
            net.train(training)  # expect: eval-mode
        for x in batches(4):
            with torch.set_grad_enabled(training):
                loss = mse(net(x), x)
            if training:
                _step(opt, loss)
    return net
