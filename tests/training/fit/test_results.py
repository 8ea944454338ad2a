"""What a run hands out: weights, sound, pictures and rows for a logger."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import soundfile
import torch
from torch import nn

import gradtight as gt
from gradtight.training.fit.checkpoints import files
from tests.ranks import on_ranks
from tests.training.runs import assert_same, batches, hook, line, rows


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    return net


def train_twins(out, averaged):
    nets = {"a": tied(), "b": tied()}
    averages = {name: gt.EMA(nets[name], 0.5) for name in averaged}
    updater = gt.Updater(torch.optim.SGD(nn.ModuleDict(nets).parameters(), 0.1))
    phase = gt.Phase("p", updater, lambda batch: nets["b"](nets["a"](batch)).exp().mean())
    gt.Engine([phase], modules=nets, callbacks=averages.values()).fit(batches(), steps=3, out=out, progress=False)
    return nets, averages


def test_each_of_two_like_networks_gets_its_own_weights_and_average(tmp_path):
    nets, averages = train_twins(tmp_path, "ba")
    for name, net in nets.items():
        gt.load_weights(loaded := tied(), tmp_path, name)
        assert_same(loaded.state_dict(), net.state_dict())
        gt.load_weights(loaded, tmp_path, name, ema=True)
        with averages[name].applied():
            assert_same(loaded.state_dict(), net.state_dict())


@pytest.mark.parametrize("has_own", [True, False])
def test_a_network_takes_its_own_average_or_else_those_of_all_its_parts(tmp_path, has_own):
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))

    net = build()
    whole, first, last = gt.EMA(net, 0.9), gt.EMA(net[0], 0.5), gt.EMA(net[2], 0.7)
    phase = gt.Phase("p", gt.Updater(torch.optim.SGD(net.parameters(), 0.1)), lambda batch: net(batch).exp().mean())
    callbacks = [first, whole, last] if has_own else [first, last]
    engine = gt.Engine([phase], modules={"net": net, "last": net[2]}, callbacks=callbacks)
    engine.fit(batches(), steps=3, out=tmp_path, progress=False)
    gt.load_weights(loaded := build(), tmp_path, "net", ema=True)
    gt.load_weights(part := nn.Linear(3, 3), tmp_path, "last", ema=True)
    with ExitStack() as stack:
        for average in [whole] if has_own else [first, last]:
            stack.enter_context(average.applied())
        assert_same(loaded.state_dict(), net.state_dict())
    with last.applied():
        assert_same(part.state_dict(), net[2].state_dict())
    with pytest.raises(gt.GradtightError, match="meta device"):
        gt.load_weights(build().to("meta"), tmp_path, "net")


def test_what_cannot_be_loaded_is_refused_and_changes_nothing(tmp_path):
    train_twins(tmp_path, "b")
    wider = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 4))
    for net, path, name, options, why in [
        (tied(), tmp_path / "none", "a", {}, "neither a checkpoint"),
        (tied(), tmp_path, "c", {}, "It has a, b"),
        (tied(), tmp_path, "a", {"ema": True}, "no gt.EMA"),
        (tied(), tmp_path, "a", {"best": True}, "gt.KeepBest"),
        (tied()[:2], tmp_path, "a", {}, "this module lacks 2.weight"),
        (wider, tmp_path, "a", {}, r"2.weight is \[3, 3\] there"),
    ]:
        before = net[0].bias.clone()
        with pytest.raises(gt.GradtightError, match=why):
            gt.load_weights(net, path, name, **options)
        assert_same(net[0].bias, before)
    (tmp_path / "checkpoints/step-00000003/rank-0.safetensors").write_bytes(b"")
    with pytest.raises(gt.GradtightError, match="damaged"):
        gt.load_weights(tied(), tmp_path, "a")


def test_an_average_of_unrecorded_owner_is_not_guessed(tmp_path, monkeypatch):
    def write_as_released(path, manifest, *state, write=files.write):
        write(path, {key: value for key, value in manifest.items() if key != "ema"}, *state)

    monkeypatch.setattr(files, "write", write_as_released)
    train_twins(tmp_path, "b")
    with pytest.raises(gt.GradtightError, match="same shapes"):
        gt.load_weights(tied(), tmp_path, "a", ema=True)


def test_samples_reach_the_folder_tensorboard_and_callbacks(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sound, picture, heard = 1.2 * torch.arange(200.0).sin().view(2, 100), torch.rand(3, 5, 7), []
    result = {"x": 1, "../a": gt.Audio(sound, 8000), ".png": gt.Image(picture)}
    engine = line(callbacks=[hook("after_validation", lambda _, metrics: heard.append(metrics))])
    engine.fit(batches(), steps=2, out=tmp_path, validate=lambda: result, tensorboard=True, progress=False)
    assert heard == [result] * 2 and rows(tmp_path)[0] == {"step": 0, "val/x": 1}
    read, rate = soundfile.read(tmp_path / "samples" / "step-0000002-..%2Fa.wav", dtype="float32")
    torch.testing.assert_close((torch.from_numpy(read).T, rate), (sound.clamp(-1, 1), 8000), rtol=0, atol=2**-15)
    pixels = np.array(PIL.Image.open(tmp_path / "samples" / "step-0000000.png"))
    assert_same(torch.from_numpy(pixels), (255 * picture).round().byte().permute(1, 2, 0))
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    assert (tags["audio"], tags["images"]) == (["val/../a"], ["val/.png"])


def test_every_layout_of_a_sample_gives_the_same_file(tmp_path):
    def contents(sample):
        sample.save(tmp_path / "file")
        return (tmp_path / "file").read_bytes()

    sound, grey = torch.arange(-20, 20).view(2, 20) / 32, torch.arange(30, dtype=torch.uint8).view(5, 6)
    sounds = [sound, sound.T, sound[None].bfloat16(), sound.double().numpy(), (sound * 2**15).short()]
    assert len({contents(gt.Audio(each, 8000)) for each in sounds}) == 1
    pictures = [grey, grey[None], grey[..., None].numpy(), (grey[None, None] / 255).requires_grad_()]
    assert len({contents(gt.Image(each)) for each in pictures}) == 1
    for wrong in (torch.zeros(16, 3, 16, 16), torch.zeros(9, 9, dtype=torch.int64), torch.zeros(0), "a.wav"):
        for kind in (gt.Image, lambda values: gt.Audio(values, 8000)):
            with pytest.raises(gt.GradtightError, match="takes"):
                kind(wrong)


def _log_as_the_manual_does(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
            patch.setenv(name, "true")
        patch.setenv("MLFLOW_TRACKING_URI", (folder / "store").as_uri())
        patch.chdir(folder)
        page = (Path(__file__).parents[3] / "docs" / "fit.md").read_text("utf-8")
        names = {"gt": gt, "engine": line(), "loader": batches()}
        exec(re.search(r"```py\n(import mlflow.*?)```", page, re.DOTALL)[1], names)
        mlflow = names["mlflow"]
        logged = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "p/loss")
        return [[each.step, each.value] for each in logged]


def test_the_manuals_logger_gives_mlflow_every_row(tmp_path):
    line().fit(batches(), steps=100, out=tmp_path / "run", progress=False)
    (logged,) = on_ranks(1, _log_as_the_manual_does, tmp_path)  # a process of its own, for MLflow's global state
    assert logged == [[row["step"], row["p/loss"]] for row in rows(tmp_path / "run")]
