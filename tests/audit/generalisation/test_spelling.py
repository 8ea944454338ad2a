"""A verdict follows from what a program does. Its names, its spelling and its weights do not enter."""

import random
import string

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import gradtight as gt
from tests.audit.generalisation import kit
from tests.audit.generalisation.kit import batches, mlp, mse, noise, scaler, sgd

pytestmark = pytest.mark.filterwarnings("ignore")

# `$a` to `$f` are variables and `$Class` is a class. The rest are the keys of SPELLINGS.
PROGRAMS = {
    "a logged gradient is lost": (
        """
$a = mlp(); $b = sgd($a)
for i, x in enumerate(batches(8)):
    $b.zero_grad()
    $distance($a(x), x).backward()
    $c = $log(list($a.parameters()))
    if i % 2: $b.step()
""",
        [("lost-grad", "error")],
    ),
    "a term is a number": (
        """
$a = mlp(); $b = sgd($a)
for i, x in enumerate(batches(6)):
    $b.zero_grad()
    $c = $a(x).abs().mean().item()
    ($distance($a(x), x) + $weighted($c, i, $number)).backward()
    $b.step()
""",
        [("dead-term", "error")],
    ),
    "a number is logged, and another is added": (
        """
$a = mlp(); $b = sgd($a)
for i, x in enumerate(batches(6)):
    $b.zero_grad()
    $c = $distance($a(x), x)
    $d = $c.item()
    ($c + $weighted(x.mean().item(), i, $number)).backward()
    $b.step()
""",
        [],
    ),
    "a codebook is frozen": (
        """
$a, $b = mlp(), torch.randn(8, 4); $c = sgd($a)
for x in batches(6):
    $c.zero_grad()
    $d = $a(x)
    ($distance($d.detach(), $b) + $number * $distance($d, $b)).backward()
    $c.step()
""",
        [],
    ),
    "a target network is not frozen": (
        """
$a, $b = mlp(), mlp(); $c = sgd($a)
for x in batches(6):
    $c.zero_grad()
    $distance($a(x), $b(x)).backward()
    $c.step()
""",
        [("unowned", "note")],
    ),
    "a layer is forgotten between two optimizers": (
        """
$a, $b, $c = mlp(), mlp(), torch.ones(1, requires_grad=True)
$d, $e = torch.optim.SGD([$c]), sgd($a)
for x in batches(6):
    $d.zero_grad(), $e.zero_grad()
    $distance($c * $b($a(x)), x).backward()
    $d.step(), $e.step()
""",
        [("unowned", "warning")],
    ),
    "a block is recomputed": (
        """
class $Class(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)
    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.block(ctx.x.requires_grad_()).backward(grad)
        return None, ctx.x.grad
$a = mlp(); $b = sgd($a)
for x in batches(6):
    $b.zero_grad()
    $c = $Class.apply($a, noise().requires_grad_())
    ($distance($c, x) + $c.abs().mean()).backward()
    $b.step()
""",
        [],
    ),
    "a generator's loss stays in the discriminator": (
        """
$a, $b = gan(); $c, $d = sgd($a), sgd($b)
for x in batches(6):
    ($distance($b(x), torch.ones(8, 1)) + $b($a(x).detach()).square().mean()).backward()
    $d.step(), $d.zero_grad()
    $distance($b($a(x)), torch.ones(8, 1)).backward()
    $c.step(), $c.zero_grad()
""",
        [("leak", "error")],
    ),
}
SPELLINGS = {
    "distance": [
        functional.mse_loss,
        functional.smooth_l1_loss,
        lambda a, b: functional.l1_loss(b, a),
        lambda a, b: (a - b).square().mean(),
        lambda a, b: ((b - a) * (b - a)).sum() / 32,
        lambda a, b: torch.dist(a, b),
    ],
    "log": [
        lambda ps: [p.grad.norm() for p in ps],
        lambda ps: sum(p.grad.data.pow(2).sum().item() for p in ps) ** 0.5,
        lambda ps: torch.cat([p.grad.flatten() for p in ps]).abs().max(),
        lambda ps: nn.utils.get_total_norm([p.grad for p in ps]),
        lambda ps: nn.utils.clip_grad_norm_(ps, float("inf")),
        lambda ps: [p.grad.numpy().std() for p in ps],
    ],
    "weighted": [
        lambda value, step, weight: weight * value,
        lambda value, step, weight: abs(value) ** 0.5 / (1 + weight),
        lambda value, step, weight: weight * (1 - value),
        lambda value, step, weight: (step + 1) * weight * value,
        lambda value, step, weight: weight**step * value,
        lambda value, step, weight: value,
    ],
}
CLASSES = ["Checkpointed", "Round", "Add", "LinearBackward", "Again", "_F"]


def verdicts(train):
    torch.manual_seed(0)
    with gt.audit() as report:
        train()
    assert not [line for line in report.unchecked if "failed" in line]
    return [(finding.rule, finding.severity) for finding in report.findings if finding.rule != "wasted-grad"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("title", PROGRAMS)
def test_renaming_and_respelling_leave_the_verdict(title, seed):
    draw = random.Random(f"{title} {seed}")
    template, expected = PROGRAMS[title]
    names = {key: draw.choice(["", "_"]) + "".join(draw.choices(string.ascii_letters, k=7)) for key in "abcdef"}
    words = {key: key for key in SPELLINGS} | {"Class": CLASSES[seed], "number": draw.uniform(0.05, 0.95)}
    scope = vars(kit) | {key: ways[seed] for key, ways in SPELLINGS.items()}
    source = string.Template(template).substitute(names | words)
    assert verdicts(lambda: exec(source, scope)) == expected, source


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("clearing", ["never", "before", "after", "by hand"])
def test_a_backward_beside_an_updater_is_lost(clearing, accumulate):
    def train():
        net = mlp()
        updater = gt.Updater(sgd(net), accumulate=accumulate)
        for x in batches():
            if clearing == "before":
                net.zero_grad()
            mse(net(x), x).backward()
            updater.minimize(net[0].weight.square().sum())
            if clearing == "after":
                net.zero_grad()
            if clearing == "by hand":
                for parameter in net.parameters():
                    parameter.grad = None

    assert ("lost-grad", "error") in verdicts(train)


@pytest.mark.parametrize("zeros", [lambda p: 0 * p.grad, lambda p: torch.zeros_like(p.grad), lambda p: p.grad.mul_(0)])
def test_writing_zeros_is_a_clearing_and_no_use(zeros):
    def train():
        net = mlp()
        optimizer = sgd(net)
        for i, x in enumerate(batches()):
            mse(net(x), x).backward()
            if i % 2:
                optimizer.step()
            for parameter in net.parameters():
                parameter.grad = zeros(parameter)

    assert verdicts(train) == [("lost-grad", "error")]


def test_a_gradient_that_waits_out_one_step_for_the_next_is_not_lost():
    def train():
        net = mlp()
        optimizer = sgd(net)
        for x in batches(6):
            optimizer.zero_grad()
            mse(net(x), x).backward()
            waiting = [parameter.grad for parameter in net.parameters()]
            for parameter in net.parameters():
                parameter.grad = None
            mse(net(-x), x).backward()
            optimizer.step()
            for parameter, gradient in zip(net.parameters(), waiting, strict=True):
                parameter.grad = gradient
            optimizer.step()

    assert verdicts(train) == []


@pytest.mark.parametrize("way", ["gradient", "weights"])
def test_a_copy_that_is_put_to_use_is_not_lost(way):
    def train():
        net = mlp()
        optimizer = sgd(net)
        for x in batches(6):
            copies = []
            for half in x.chunk(2):
                optimizer.zero_grad()
                mse(net(half), half).backward()
                copies.append([parameter.grad.clone() for parameter in net.parameters()])
            for parameter, copy in zip(net.parameters(), copies[0], strict=True):
                target = parameter.grad if way == "gradient" else parameter.data
                target.sub_(copy, alpha=0.3)
            optimizer.step()

    assert verdicts(train) == []


@pytest.mark.parametrize("growth_interval", [2, 1000])
@pytest.mark.parametrize(("limit", "scaled"), [(0.0137, True), (3.0, True), (0.0137, False), (20.0, False)])
def test_a_clip_limit_is_scaled_if_it_comes_from_the_scale(limit, scaled, growth_interval):
    def train():
        net, amp = mlp(), scaler(growth_interval=growth_interval)
        optimizer = sgd(net)
        for x in batches(6):
            optimizer.zero_grad()
            amp.scale(mse(net(x), x)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), limit * amp.get_scale() if scaled else limit)
            amp.step(optimizer)
            amp.update()
            amp.get_scale()  # for the log

    assert verdicts(train) == ([] if scaled else [("loss-scale", "error")])


@pytest.mark.parametrize(
    ("dtype", "options", "words"),
    [(torch.float16, {}, "is 0 in float16"), (torch.float32, {"eps": 0}, "positive"), (torch.float32, {}, None)],
)
def test_nan_that_a_step_makes_is_found_though_no_loss_shows_it(dtype, options, words):
    with gt.audit() as report:
        table = nn.Embedding(4, 2, dtype=dtype)
        optimizer = torch.optim.Adam(table.parameters(), **options)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([0])).sum().backward()
            optimizer.step()
    assert [words in finding.fix for finding in report.problems] == ([True] if words else [])


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("game", [True, False], ids=["two players", "two phases"])
def test_gradients_that_cancel_are_a_leak_only_between_players(game, joined):
    def train():
        first, judge = kit.gan()
        optimizers = sgd(first), sgd(judge)
        for x in batches(6):
            made = first(noise())
            judge(made).mean().neg().backward(retain_graph=True)
            if not game:
                judge(made.repeat(2, 1)).mean().backward()
            elif joined:
                (judge(torch.cat([made, x])) * torch.tensor([1, -1]).repeat_interleave(8)[:, None]).mean().backward()
            else:
                (judge(made).mean() - judge(x).mean()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    if game:
        assert verdicts(train) == [("leak", "error")]
    else:  # the two phases cancel, exactly or to rounding, so nothing is learnt
        rules = {rule for rule, _ in verdicts(train)}
        assert rules and rules <= {"zero-gradient", "lost-update"}


@pytest.mark.parametrize(("bare_score", "severity"), [(True, "error"), (False, "note")])
def test_a_critic_is_told_from_a_shared_decoder(bare_score, severity):
    def train():
        first, second = mlp(), mlp()
        optimizers = sgd(first), sgd(second)
        for x in batches(6):
            output = second(first(x))
            (-torch.minimum(*output.chunk(2, 1)).mean() if bare_score else mse(output, x)).backward()
            mse(second(noise()), x).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert verdicts(train) == [("leak", severity)]


def test_a_chain_of_schedulers_may_have_any_name():
    class Relay(lr_scheduler.SequentialLR):
        pass

    def train():
        net = mlp()
        optimizer = sgd(net)
        relay = Relay(optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)], [100])
        for x in batches(6):
            optimizer.zero_grad()
            mse(net(x), x).backward()
            optimizer.step()
            relay.step()

    assert verdicts(train) == []


def test_zipped_loaders_begin_one_epoch():
    def train():
        net = mlp()
        optimizer = sgd(net)
        _by_epoch = lr_scheduler.StepLR(optimizer, 1)
        for _, x, y in zip(range(5), kit.loader(), kit.loader(), strict=False):
            optimizer.zero_grad()
            mse(net(x), y).backward()
            optimizer.step()

    assert verdicts(train) == [("scheduler", "note")]


def test_a_loss_is_named_anew_when_it_gains_a_term():
    with gt.audit() as report:
        net = mlp()
        optimizer = sgd(net)
        for step, x in enumerate(batches(8)):
            near = mse(net(x), x)
            total = near if step < 4 else near + net(x).abs().mean()
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
    assert [loss.name for loss in report.losses] == ["total"]
