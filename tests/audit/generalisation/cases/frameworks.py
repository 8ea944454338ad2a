"""Accelerate, Ignite, the Coqui Trainer and the Transformers Trainer."""

import tempfile

import torch
import trainer as coqui
import transformers
from accelerate import Accelerator
from ignite import engine as ignite
from ignite import handlers
from torch import nn
from torch.optim import lr_scheduler

from tests.audit.generalisation.kit import adam, gan, loader, mlp, mse, noise, scaler, sgd


def accelerate_gan_accumulates(fault):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    G, D = gan()
    G, D, opt_g, opt_d, data = accelerator.prepare(G, D, adam(G), adam(D), loader(16))
    for x in data:
        with accelerator.accumulate(G, D):
            D.requires_grad_(fault)
            fake = G(x)
            accelerator.backward(mse(D(fake), 1))  # expect: leak
            opt_g.step()
            opt_g.zero_grad()
            D.requires_grad_(True)
            accelerator.backward(mse(D(x), 1) + mse(D(fake.detach()), 0))
            opt_d.step()  # expect: leak
            opt_d.zero_grad()
    return G, D


def accelerate_clears_the_model_itself(fault):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    net = mlp()
    net, optimizer, data = accelerator.prepare(net, adam(net), loader(18))
    for x in data:
        with accelerator.accumulate(net):
            accelerator.backward(mse(net(x), x))  # expect: lost-grad
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()  # expect: lost-grad
            (net if fault else optimizer).zero_grad()  # expect: lost-grad
    return net


def accelerate_steps_the_unprepared_optimizer(fault):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    net = mlp()
    plain = sgd(net)
    net, optimizer, data = accelerator.prepare(net, plain, loader(12))
    for x in data:
        with accelerator.accumulate(net):
            accelerator.backward(mse(net(x), x))  # expect: stale-grad
            (plain if fault else optimizer).step()  # expect: stale-grad
            optimizer.zero_grad()  # expect: stale-grad
    return net


def accelerate_forgets_its_scheduler(fault):
    accelerator = Accelerator(cpu=True)
    net = mlp()
    optimizer = adam(net)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 16)  # expect: scheduler
    net, optimizer, data, schedule = accelerator.prepare(net, optimizer, loader(), schedule)
    for x in [*data, *data]:
        accelerator.backward(mse(net(x), x))
        optimizer.step()  # expect: scheduler
        if not fault:
            schedule.step()
        optimizer.zero_grad()
    return net


def ignite_supervised_with_its_own_schedule():
    net = mlp()
    optimizer = sgd(net)
    engine = ignite.create_supervised_trainer(net, optimizer, mse, gradient_accumulation_steps=3)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine.add_event_handler(ignite.Events.ITERATION_STARTED, handlers.create_lr_scheduler_with_warmup(decay, 0.0, 4))
    engine.run([(x, x) for x in loader()], max_epochs=3)
    return net


def ignite_wraps_a_torch_scheduler():
    net = mlp()
    optimizer = sgd(net)
    engine = ignite.create_supervised_trainer(net, optimizer, mse)
    engine.add_event_handler(ignite.Events.EPOCH_STARTED, handlers.LRScheduler(lr_scheduler.StepLR(optimizer, 1)))
    engine.run([(x, x) for x in loader()], max_epochs=3)
    return net


def ignite_clips_in_a_handler(fault):
    net = mlp()
    optimizer = sgd(net)

    def clip():
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)  # expect: clip

    def iterate(engine, x):
        optimizer.zero_grad()
        mse(net(x), x).backward()
        if not fault:
            clip()
        optimizer.step()  # expect: clip

    engine = ignite.Engine(iterate)
    if fault:
        engine.add_event_handler(ignite.Events.ITERATION_COMPLETED, clip)
    engine.run(loader(), max_epochs=2)
    return net


def ignite_gan_shares_a_scaler(fault):
    G, D = gan()
    opt_g, opt_d, amp = adam(G), adam(D), scaler(growth_interval=3)

    def iterate(engine, x):
        fake = G(noise())
        G.zero_grad()
        amp.scale(mse(D(fake), 1)).backward(retain_graph=True)
        D.zero_grad()
        amp.scale(mse(D(x), 1) + mse(D(fake if fault else fake.detach()), 0)).backward()  # expect: leak
        amp.step(opt_g)  # expect: leak
        amp.step(opt_d)
        amp.update()

    ignite.Engine(iterate).run(loader(), max_epochs=2)
    return G, D


class _Coqui(coqui.TrainerModel):
    def __init__(self):
        super().__init__()
        self.G, self.D = gan()

    def forward(self, x):
        return self.G(x)

    def get_criterion(self):
        return [nn.MSELoss(), nn.MSELoss()]

    def get_optimizer(self):
        return [sgd(self.D), sgd(self.G)]

    def get_data_loader(self, *args, **kwargs):
        return torch.utils.data.DataLoader([{"x": x} for x in torch.randn(64, 4)], batch_size=8)


def _coqui_fit(model, accumulate=1, **options):
    config = coqui.TrainerConfig(**{"epochs": 2, "run_eval": False, "grad_clip": [0.0, 0.0], **options})
    with tempfile.TemporaryDirectory() as folder:
        arguments = coqui.TrainerArgs(grad_accum_steps=accumulate)
        coqui.Trainer(arguments, config, folder, model=model, parse_command_line_args=False).fit()
    return model


def coqui_caches_the_generator_output():
    """The discriminator goes first, so the trainer's clearing at the end of a batch comes in time."""

    class Model(_Coqui):
        def train_step(self, batch, criterion, optimizer_idx):
            if optimizer_idx == 0:
                self.fake = self.G(batch["x"])
                return {}, {"loss": mse(self.D(batch["x"]), 1) + mse(self.D(self.fake.detach()), 0)}
            return {}, {"loss": mse(self.D(self.fake), 1)}

    return _coqui_fit(Model(), grad_clip=[0.5, 0.5])


def coqui_with_one_optimizer(fault):
    class Model(_Coqui):
        def train_step(self, batch, criterion, optimizer_idx=None):
            score = self.D(self.G(batch["x"]).detach() if fault else self.G(batch["x"]))  # expect: unreached
            return {}, {"loss": mse(score, 1)}  # expect: unreached

        def get_criterion(self):
            return nn.MSELoss()

        def get_optimizer(self):
            return adam(self)

    return _coqui_fit(Model(), 2, grad_clip=0.5, lr_scheduler="StepLR", lr_scheduler_params={"step_size": 1})


def _transformers_fit(model, kind=transformers.Trainer, optimizers=(None, None), **options):
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(16, (36, 5))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, num_train_epochs=2, learning_rate=0.01, **quiet, **options
        )
        kind(model, arguments, train_dataset=rows, optimizers=optimizers).train()
    return model


def _bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=16, **sizes))


def transformers_accumulates_and_checkpoints():
    return _transformers_fit(_bert(), gradient_accumulation_steps=2, gradient_checkpointing=True, warmup_steps=2)


def transformers_leaves_the_pooler_unused():
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return mse(model(inputs["input_ids"]).last_hidden_state[:, 0, 0], inputs["labels"])

    return _transformers_fit(_bert().bert, Trainer, remove_unused_columns=False, optim="adafactor")


def transformers_loss_drops_a_term(fault):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            first, second = model(**inputs), model(**inputs)
            agreement = mse(first.logits, second.logits)
            return first.loss + 50 * (float(agreement) if fault else agreement)  # expect: dead-term

    return _transformers_fit(_bert(), Trainer)


def transformers_gets_an_optimizer_without_the_head(fault):
    model = _bert()
    optimizer = torch.optim.AdamW((model.bert if fault else model).parameters())  # expect: unowned
    return _transformers_fit(model, optimizers=(optimizer, None))
