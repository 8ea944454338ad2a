"""What only a GPU can get wrong in an Engine and in `fit`."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus

import gradtight as gt


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 8, num_layers=2, dropout=0.4, batch_first=True), nn.Linear(8, 3)

    def forward(self, sequences):
        return self.head(self.gru(sequences)[0])


def dense():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))


class Game:
    def __init__(self, device, network=dense, wrap=lambda network: network):
        torch.manual_seed(1)
        self.G, self.D = wrap(network().to(device)), wrap(network().to(device))
        self.batches = list(torch.randn(6, 8, 5, 3).to(device))
        self.opt_d, self.opt_g = (torch.optim.Adam(net.parameters(), 0.01) for net in (self.D, self.G))

    def d_loss(self, real, fake):
        return softplus(-self.D(real)).mean() + softplus(self.D(fake)).mean()

    def g_loss(self, real, fake):
        return softplus(-self.D(fake)).mean()

    def engine(self, *first_phases, forward=None, **options):
        d, g = gt.Phase("d", gt.Updater(self.opt_d), self.d_loss), gt.Phase("g", gt.Updater(self.opt_g), self.g_loss)
        modules = {"G": self.G, "D": self.D}
        return gt.Engine([*first_phases, d, g], forward=forward or self.G, modules=modules, **options)

    def weights(self):
        return torch.cat([each.detach().flatten() for net in (self.G, self.D) for each in net.parameters()])


def temperature_on_the_cpu():
    alpha = torch.zeros((), requires_grad=True)
    return gt.Phase("alpha", gt.Updater(torch.optim.SGD([alpha], 0.1)), lambda real, fake: (alpha - 1).square())


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_an_engine_takes_the_steps_of_the_plain_loop(device, precision):
    plain = Game(device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
    for real in plain.batches:
        with autocast:
            fake = plain.G(real)
        for optimizer, loss, seen in (plain.opt_d, plain.d_loss, fake.detach()), (plain.opt_g, plain.g_loss, fake):
            optimizer.zero_grad()
            with autocast:
                value = loss(real, seen)
            value.backward()
            optimizer.step()
    ours = Game(device)
    ours.engine(precision=precision).fit(ours.batches, steps=6, progress=False)
    assert torch.equal(ours.weights(), plain.weights())


def test_a_replay_has_the_same_recurrent_dropout(device):
    game, outputs = Game(device, Recurrent), []

    def forward(real):
        outputs.append(game.G(real))
        return outputs[-1]

    engine = game.engine(forward=forward, microbatches=2)
    for step in range(3):
        outputs.clear()
        engine.step(game.batches[step])
        assert torch.equal(torch.cat(outputs[:2]), torch.cat(outputs[-2:]))
    assert not torch.equal(game.G(game.batches[0]), game.G(game.batches[0]))


@pytest.mark.parametrize("network", [dense, Recurrent])
@pytest.mark.parametrize("interruption", ["validation", "resume"])
def test_nothing_between_steps_changes_the_dropout(device, network, interruption, tmp_path):
    loop = Game(device, network)
    engine = loop.engine(temperature_on_the_cpu())
    for batch in loop.batches:
        engine.step(batch)
    options, stops = {"validate": dict, "validate_every": 2}, [6]
    if interruption == "resume":
        pytest.importorskip("safetensors")
        options, stops = {"out": tmp_path, "checkpoint_every": 2}, [3, 6]
    for steps in stops:
        game = Game(device, network)
        on_host = [batch.cpu() for batch in game.batches]
        game.engine(temperature_on_the_cpu()).fit(on_host, steps=steps, progress=False, **options)
    assert torch.equal(game.weights(), loop.weights())


def test_a_first_parameter_on_the_cpu_leaves_the_precision_alone(device):
    game, dtypes = Game(device), []
    game.G.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    engine = game.engine(temperature_on_the_cpu(), precision="bf16")
    engine.step(game.batches[0])
    with engine.autocast():
        game.G(game.batches[0])
    assert dtypes == [torch.bfloat16] * 2


def test_fit_moves_packed_sequences(device):
    rnn = nn.GRU(3, 4).to(device)
    phase = gt.Phase("p", gt.Updater(torch.optim.SGD(rnn.parameters())), lambda batch: rnn(batch["text"])[1].mean())
    batch = {"text": nn.utils.rnn.pack_sequence([torch.ones(4, 3), torch.ones(2, 3)])}
    assert gt.Engine([phase]).fit([batch], steps=2, progress=False)["step"] == 2


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_atomic_sums_are_not_taken_for_another_forward(device, precision):
    def deep():
        blocks = [(nn.Conv1d(64, 64, 5, padding=2), nn.GroupNorm(1, 64), nn.GELU()) for _ in range(8)]
        return nn.Sequential(*(layer for block in blocks for layer in block))

    game, bins = Game(device, deep), torch.randint(32, (2048,), device=device)

    def forward(points):
        return game.G(points.new_zeros(len(points), 64, 32).index_add(2, bins, points)).float()

    engine = game.engine(forward=forward, microbatches=2, precision=precision)
    assert engine.step(torch.randn(4, 64, 2048, device=device))["g"].stepped


def test_fit_logs_the_losses_of_a_function_that_reuses_its_outputs(device):
    def logged(wrap):
        game = Game(device, lambda: nn.Linear(3, 3))
        phase = gt.Phase("d", gt.Updater(game.opt_d), wrap(lambda real: game.D(real).square().mean()))
        return gt.Engine([phase]).fit(game.batches, steps=10, progress=False)["d/loss"]

    assert logged(torch.compile(backend="cudagraphs")) == pytest.approx(logged(lambda loss: loss), rel=1e-4)


def test_an_update_waits_for_the_device_once(device):
    game = Game(device, lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(5)))
    engine = game.engine(callbacks=[gt.EMA(game.G)])
    for batch in game.batches:
        engine.step(batch)
    if device.type != "cuda":
        pytest.skip("tests/recipes/test_cuda.py counts the reads on a CPU")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()  # torch warns that the mode is a prototype
        try:
            engine.step(game.batches[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(each.message) for each in caught) == 2


@pytest.fixture
def one_rank(device, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_gather_takes_tensors_of_any_device(device, one_rank):
    gathered = gt.gather([torch.ones(2), torch.ones(3, device=device)])
    assert [(len(each), each.device) for each in gathered] == [(2, torch.device("cpu")), (3, device)]


def test_offloaded_shards_compute_on_their_mesh(device, one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    mesh, policy = init_device_mesh(device.type, (1,)), CPUOffloadPolicy(pin_memory=device.type == "cuda")
    game, seen = Game(device, wrap=lambda network: fully_shard(network, mesh=mesh, offload_policy=policy)), []
    game.G[0].register_forward_hook(lambda module, inputs, output: seen.append((output.device, output.dtype)))
    game.engine(precision="bf16").fit([game.batches[0].cpu()], steps=2, progress=False)
    assert set(seen) == {(device, torch.bfloat16)}
