"""Random correct loops get no alarm, and the same loops with one fault planted get the right one, at its line."""

import random
from dataclasses import dataclass

import pytest

from tests.audit.generalisation import examiner

HEADER = """import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler
from tests.audit.generalisation.kit import batches, mlp, mse, noise, scaler
"""
# For each game: each network's main term, and a second one. `{cut}` is where a fault may cut the graph.
GAMES = {
    "supervised": {"a": ("mse(a(x){cut}, x)", "a(-x).abs().mean()")},
    "adversarial": {
        "b": ("mse(b(x){cut}, 1) + mse(b(a(x).detach()){cut}, 0)", "b(noise()).square().mean()"),
        "a": ("mse(b(a(x){cut}), 1)", "mse(a(x), x)"),
    },
    "actor and critic": {
        "b": ("mse(b(x){cut}, x.sin())", "b(-x).abs().mean()"),
        "a": ("-b(x + a(x){cut}).float().mean()", "a(x).square().mean()"),
    },
    "two judges": {
        "b": ("mse(b(x){cut}, 1) + mse(b(a(x).detach()){cut}, 0)", "b(noise()).square().mean()"),
        "c": ("mse(c(x){cut}, 1) + mse(c(a(x).detach()){cut}, 0)", "c(noise()).square().mean()"),
        "a": ("mse(b(a(x){cut}), 1) + mse(c(a(x){cut}), 1)", "mse(a(x), x)"),
    },
    "unrelated": {"a": ("mse(a(x){cut}, x)", "a(-x).abs().mean()"), "b": ("mse(b(x){cut}, -x)", "b(x).abs().mean()")},
}
OPTIMIZERS = ["SGD({}, lr=0.05)", "SGD({}, lr=0.02, momentum=0.9)", "AdamW({})", "Adam({}, fused=True)", "RMSprop({})"]
CLEARS = ["opt_{0}.zero_grad()", "opt_{0}.zero_grad(set_to_none=False)", "{0}.zero_grad()", "wipe({0})"]
CLIPS = ["clip_grad_norm_({}.parameters(), 0.02)", "clip_grad_value_({}.parameters(), 0.002)"]
SCHEDULERS = ["ExponentialLR({}, 0.9)", "CosineAnnealingLR({}, 30)", "LambdaLR({}, lambda step: 1 / (1 + step))"]
# Each fault, and the rules that may name it.
FAULTS = {
    "leak": "leak",
    "no clearing": "stale-grad",
    "cleared before the step": "lost-grad",
    "cleared in the window": "lost-grad",
    "no step": "never-stepped",
    "cut": "unreached",
    "constant term": "dead-term",
    "layer left out": "unowned",
    "unscaled loss": "loss-scale",
    "clipped while scaled": "loss-scale|clip",
    "clipped late": "clip",
    "root of zero": "non-finite",
    "step before backward": "stale-graph",
    "autocast around all": "stale-cast",
    "idle scheduler": "scheduler",
}


@dataclass
class Player:
    """One network, with the habits of the code that trains it."""

    name: str
    main: str
    second: str
    optimizer: str
    clear: str
    clip: str | None
    scheduler: str | None
    parts: int
    every: int
    apart: bool
    """Each term has a backward of its own."""
    in_function: bool


def random_player(draw, name, terms):
    return Player(
        name,
        *terms,
        optimizer=draw.choice(OPTIMIZERS),
        clear=draw.choice(CLEARS).format(name),
        clip=draw.choice([None, *CLIPS]),
        scheduler=draw.choice([None, *SCHEDULERS]),
        parts=draw.choice([1, 1, 2, 4]),
        every=draw.choice([1, 1, 1, 2]),
        apart=draw.random() < 0.3,
        in_function=draw.random() < 0.5,
    )


def can_have(fault, player, game, precision):
    judged = game not in ("supervised", "unrelated") and player.name != "a"
    return {
        "leak": judged,
        "no clearing": not judged,
        "cleared in the window": player.parts > 1,
        # Torch's scaler and its clip by value raise where there is no gradient at all.
        "cut": "b(" in player.main and player.name == "a" and precision != "fp16" and player.clip != CLIPS[1],
        "constant term": not player.apart,
        "unscaled loss": precision == "fp16",
        "clipped while scaled": precision == "fp16" and player.clip,
        "clipped late": player.clip,
        "root of zero": precision != "fp16",  # a scaler would skip every step
        "step before backward": precision == "32" and player.apart,
        "autocast around all": precision == "bf16",
        "idle scheduler": player.scheduler,
    }.get(fault, True)


def indented(lines):
    return [f"    {line}" for line in lines]


def marked(line, fault, *kinds):
    return f"{line}  # expect: {FAULTS[fault]}" if fault and fault in kinds else line


def setup_of(player, fault):
    name = player.name
    parameters = f"{name}[2].parameters()" if fault == "layer left out" else f"{name}.parameters()"
    optimizer = f"opt_{name} = torch.optim.{player.optimizer.format(parameters)}"
    lines = [f"{name}, amp_{name} = mlp(), scaler(init_scale=64.0, growth_interval=5)"]
    lines.append(marked(optimizer, fault, "layer left out", "no step"))
    if player.scheduler:
        scheduler = f"decay_{name} = lr_scheduler.{player.scheduler.format(f'opt_{name}')}"
        lines.append(marked(scheduler, fault, "idle scheduler"))
    return lines


def backwards_of(player, fault, precision):
    main, second = player.main.format(cut=".detach()" * (fault == "cut")), player.second
    second = {
        "constant term": f"{second}.item()",
        "root of zero": f"(0 * {second}).sqrt()",
        "cut": "b(x).abs().mean()",
    }.get(fault, second)
    lines = [marked(player.clear, fault, fault)] if fault == "cleared in the window" else []
    for loss in [main, second] if player.apart else [f"{main} + {second}"]:
        scaled = f"amp_{player.name}.scale(loss)" if precision == "fp16" else "loss"
        lines += [
            f"with torch.autocast('cpu', torch.{'b' * (precision == 'bf16')}float16, {precision != '32'}):",
            marked(f"    loss = {loss}", fault, "cut", "constant term", "root of zero", "autocast around all"),
            *([scaled, "loss.backward()"] if fault == "unscaled loss" else [f"{scaled}.backward()"]),
        ]
        lines[-1] = marked(lines[-1], fault, "unscaled loss", "no clearing", "no step")
    if fault == "step before backward":
        lines[-1:] = [marked(f"opt_{player.name}.step()", fault, fault), "loss.backward()"]
    return [f"for x in batch.chunk({player.parts}):", *indented(lines)]


def update_of(player, fault, precision):
    name, scaled = player.name, precision == "fp16"
    clip = [marked(player.clip.format(name), fault, "clipped late", "clipped while scaled")] if player.clip else []
    unscale = [f"amp_{name}.unscale_(opt_{name})"] if scaled and clip and fault != "clipped while scaled" else []
    step = [marked(f"amp_{name}.step(opt_{name})" if scaled else f"opt_{name}.step()", fault, "leak")]
    step += [f"amp_{name}.update()"] * scaled
    decay = [f"decay_{name}.step()"] if player.scheduler and fault not in ("idle scheduler", "no step") else []
    first = [] if fault in ("leak", "no clearing") else [player.clear]
    last = {
        "leak": [*unscale, *clip, *step, player.clear],
        "cleared before the step": [marked(player.clear, fault, fault), f"opt_{name}.step()"],
        "no step": [],
        "clipped late": [*unscale, *step, *clip],
    }.get(fault, [*unscale, *clip, *step])
    return [*first, *backwards_of(player, fault, precision), *last, *decay]


def program(seed, fault=None):
    """The source of a loop, or None if this one has no place for the fault."""
    draw = random.Random(seed)
    game, precision = draw.choice(list(GAMES)), draw.choice(["32", "32", "bf16", "fp16"])
    players = [random_player(draw, name, terms) for name, terms in GAMES[game].items()]
    draw.shuffle(players)
    hosts = [player for player in players if can_have(fault, player, game, precision)]
    if not hosts:
        return None
    setup, body = ["def wipe(network):", "    for p in network.parameters():", "        p.grad = None"], []
    for player in players:
        own = fault if player is hosts[0] else None
        setup += setup_of(player, own)
        update = update_of(player, own, precision)
        if player.in_function:
            setup += [f"def train_{player.name}(batch):", *indented(update)]
            update = [f"train_{player.name}(batch)"]
        body += [f"if i % {player.every} == 0:", *indented(update)]
    loop = ["for i, batch in enumerate(batches(16)):", *indented(body)]
    if fault == "autocast around all":
        loop = [marked("with torch.autocast('cpu', torch.bfloat16):", fault, fault), *indented(loop)]
    result = f"return [{', '.join(GAMES[game])}]"
    return "\n".join([HEADER, f"def case({'fault' * bool(fault)}):", *indented([*setup, *loop, result]), ""])


def case_of(source, path):
    print(source)
    path.write_text(source)
    namespace = {}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace["case"]


@pytest.mark.parametrize("seed", range(20))
def test_a_correct_loop_is_left_in_peace(seed, tmp_path):
    examiner.check_correct(case_of(program(seed), tmp_path / "loop.py"))


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_at_its_line(fault, number, tmp_path):
    seed = next(seed for i in range(999) if program(seed := f"{fault} {number} {i}", fault))
    case = case_of(program(seed, fault), tmp_path / "faulty.py")
    weights, report = examiner.audited(case, True)
    assert weights != examiner.weights_after(case_of(program(seed), tmp_path / "fixed.py")), "no fault"
    rules, lines = examiner.expectation(case)
    examiner.check_found(report, rules, str(tmp_path / "faulty.py"), lines)
