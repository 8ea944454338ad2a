"""An audit leaves a program's results, objects and torch itself as they would have been."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import gradtight as gt
from gradtight.audit.observer import loss_graph as graph


def fit(net, loss_of, steps=4, **options):
    optimizer = torch.optim.AdamW(net.parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(net).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
    return list(net.parameters())


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))


def plain_loss(net):
    return net(torch.randn(6, 4)).square().mean()


def transformer_teacher():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    teacher = nn.TransformerEncoder(layer, 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    def loss_of(net):
        x = torch.randn(2, 5, 16)
        with torch.no_grad():  # the fast path gives zeros where there is padding, and the slow one does not
            target = teacher(x, src_key_padding_mask=padding)
        return (net(x) - target).square().mean()

    return fit(nn.Linear(16, 16), loss_of)


def unusual_tensors():
    net = nn.ParameterDict(
        {"complex": torch.randn(3, dtype=torch.cfloat), "empty": torch.zeros(0), "brief": torch.zeros(2).bfloat16()}
    )
    return fit(net, lambda net: net["complex"].abs().sum() + net["empty"].sum() + net["brief"].sum())


def sparse_gradients():
    table = nn.Embedding(9, 3, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        table(torch.randint(9, (4,))).square().sum().backward()
        optimizer.step()
    return [table.weight]


def lazy_module():
    return fit(nn.LazyLinear(4), plain_loss)


def functional_transforms():
    return fit(nn.Linear(4, 4), lambda net: torch.vmap(torch.func.jacrev(net))(torch.randn(3, 4)).square().sum())


def scripted_and_inference():
    def loss_of(net):
        with torch.inference_mode():
            net(torch.randn(6, 4)).sum().item()
        return plain_loss(torch.jit.script(nn.Sequential(net)))

    return fit(mlp(), loss_of)


def modes_of_the_program():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.randn else result

    net = mlp()
    with Doubling():
        fit(net, plain_loss)
    with torch.device("cpu"):
        fit(net, plain_loss)
    return fit(net, plain_loss)


def swapped_parameters():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for dtype in (torch.float64, torch.float32) * 2:
            net.to(dtype)
            optimizer.zero_grad()
            net(torch.randn(6, 4, dtype=dtype)).square().mean().backward()
            optimizer.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return list(net.parameters())


def outcome(program):
    torch.manual_seed(0)
    random.seed(0)
    return [tensor.detach() for tensor in program()] + [torch.get_rng_state(), torch.tensor(random.random())]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        transformer_teacher,
        unusual_tensors,
        sparse_gradients,
        lazy_module,
        functional_transforms,
        scripted_and_inference,
        modes_of_the_program,
        swapped_parameters,
    ],
)
def test_the_same_bits_and_random_state(program):
    expected = outcome(program)
    with gt.audit() as report:
        found = outcome(program)
    assert all(torch.equal(a, b) for a, b in zip(expected, found, strict=True))
    assert (report.verdict, report.unchecked) == ("clean", []), report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole_step", [False, True])
def test_the_compiler_gets_the_same_graphs(whole_step):
    def graphs():
        torch.compiler.reset()
        seen = []

        def backend(module, inputs):
            seen.append([node.op for node in module.graph.nodes if node.op.startswith("call")])
            return module

        net = mlp()
        optimizer = torch.optim.SGD(net.parameters())
        forward = net if whole_step else torch.compile(net, backend=backend, fullgraph=True)

        def step():
            optimizer.zero_grad()
            plain_loss(forward).backward()
            optimizer.step()

        run = torch.compile(step, backend=backend) if whole_step else step
        for _ in range(200):
            run()
        return seen

    expected = graphs()
    with gt.audit() as report:
        assert graphs() == expected
    assert (report.verdict, report.steps) == ("clean", 200), report
    assert sum("compiled call" in line for line in report.unchecked) == 1
    assert not any("failed" in line for line in report.unchecked)


def test_no_graph_model_or_optimizer_is_kept_alive():
    class Marker(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient)

    gc.disable()
    try:
        with gt.audit():
            net = mlp()
            optimizer = torch.optim.SGD(net.parameters())
            for _ in range(3):
                loss = Marker.apply(plain_loss(net)).sqrt()
                watched = [weakref.ref(loss), weakref.ref(loss.grad_fn.next_functions[0][0])]
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                del loss
                assert [reference() for reference in watched] == [None, None]
            watched = [weakref.ref(thing) for thing in (net, optimizer, net[0].weight)]
            del net, optimizer
            assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()


def test_what_is_saved_or_copied_carries_no_trace():
    def saved():
        torch.manual_seed(0)
        net = mlp()
        fit(net, plain_loss)
        buffer = io.BytesIO()
        torch.save([copy.deepcopy(net), net(torch.ones(2, 4)).detach()], buffer)
        return buffer.getvalue()

    with gt.audit():
        assert b"gradtight" not in saved()


def test_torch_is_left_as_it_was_even_after_an_error():
    def state():
        classes = nn.Module, nn.Parameter, torch.optim.Optimizer, torch.amp.GradScaler, nn.MultiheadAttention
        closures = nn.utils.clip_grad_norm_.__closure__[0].cell_contents, torch.autograd._engine_run_backward
        return [dict(vars(kind)) for kind in classes], closures, torch._C._len_torch_function_stack()

    fit(mlp(), plain_loss)
    before = state()
    with pytest.raises(KeyError), gt.audit() as report:
        fit(mlp(), plain_loss)
        raise KeyError("lost")
    assert state() == before
    assert (report.verdict, report.steps, report.failure) == ("none", 4, "KeyError: 'lost'")


def test_an_error_in_a_probe_is_listed_and_training_goes_on(monkeypatch):
    expected = outcome(lambda: fit(mlp(), plain_loss))
    monkeypatch.setattr(graph.LossGraph, "describe", lambda *_: 1 / 0)
    with gt.audit() as report:
        found = outcome(lambda: fit(mlp(), plain_loss))
    assert all(torch.equal(a, b) for a, b in zip(expected, found, strict=True))
    assert (report.steps, report.problems) == (4, [])
    assert "ZeroDivisionError" in report.unchecked[0]


def test_torch_still_warns_of_an_empty_generator():
    with gt.audit(), pytest.warns(UserWarning, match="empty generator"):
        nn.utils.clip_grad_norm_((p for p in ()), 1.0)


def test_one_audit_may_run_inside_another():
    with gt.audit() as outer:
        with gt.audit() as inner:
            fit(mlp(), plain_loss)
        fit(mlp(), plain_loss)
    assert [(report.verdict, report.steps, report.unchecked) for report in (inner, outer)] == [
        ("clean", 4, []),
        ("clean", 8, []),
    ]
