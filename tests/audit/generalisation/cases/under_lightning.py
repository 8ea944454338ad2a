"""Lightning's Trainer, in both modes, and Fabric."""

import lightning as L
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler

from tests.audit.generalisation.kit import adam, batches, gan, loader, mlp, mse, noise, scaler, sgd


def _fit(model, fp16=False, **options):
    if fp16:
        options["plugins"] = [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler())]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", enable_model_summary=False, **{"max_epochs": 2, **quiet, **options})
    trainer.fit(model, loader(), loader(2) if "val_check_interval" in options else None)
    return model


class _Automatic(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), mlp()

    def training_step(self, x):
        return mse(self.head(self.body(x)), x)

    def configure_optimizers(self):
        return adam(self)


class _Manual(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.G, self.D = gan()

    def g_loss(self, x):
        return mse(self.D(self.G(x)), 1)

    def d_loss(self, x):
        return mse(self.D(x), 1) + mse(self.D(self.G(x).detach()), 0)

    def configure_optimizers(self):
        return sgd(self.G), sgd(self.D)


def automatic_accumulates_clips_and_scales():
    return _fit(_Automatic(), fp16=True, accumulate_grad_batches=3, gradient_clip_val=0.1)


def automatic_skips_batches_and_validates():
    class Model(_Automatic):
        def training_step(self, x, index):
            return None if index % 3 == 1 else super().training_step(x)

        def validation_step(self, x):
            self.log("loss", mse(self.head(self.body(x)), x))

        def configure_optimizers(self):
            optimizer = adam(self)
            plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "loss"}
            return {"optimizer": optimizer, "lr_scheduler": plateau}

    return _fit(Model(), val_check_interval=4, precision="bf16-mixed", gradient_clip_val=0.1)


def automatic_ends_before_its_first_epoch_does():
    class Model(_Automatic):
        def configure_optimizers(self):
            optimizer = adam(self)
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1)]

    return _fit(Model(), max_steps=7)


def automatic_with_weight_averaging():
    class Model(_Automatic):
        def configure_optimizers(self):
            optimizer = sgd(self)
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1)]

    model = Model()
    model.body.insert(1, nn.BatchNorm1d(8))
    return _fit(model, max_epochs=4, callbacks=[callbacks.StochasticWeightAveraging(0.01, 2, device=None)])


def automatic_with_lbfgs():
    class Model(_Automatic):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    return _fit(Model(), max_epochs=1)


def automatic_optimizer_misses_the_head(fault):
    class Model(_Automatic):
        def configure_optimizers(self):
            return torch.optim.Adam((self.body if fault else self).parameters())  # expect: unowned

    return _fit(Model())


def automatic_cuts_the_body(fault):
    class Model(_Automatic):
        def training_step(self, x):
            features = self.body(x)
            return mse(self.head(features.data if fault else features), x)  # expect: unreached

    return _fit(Model(), accumulate_grad_batches=2)


def automatic_adds_a_logged_value(fault):
    class Model(_Automatic):
        def training_step(self, x):
            z = self.body(x)
            sparsity = z.abs().mean().detach() if fault else z.abs().mean()  # expect: dead-term
            return mse(self.head(z), x) + sparsity  # expect: dead-term

    return _fit(Model(), precision="bf16-mixed")


def automatic_scheduler_is_not_returned(fault):
    class Model(_Automatic):
        def configure_optimizers(self):
            optimizer = adam(self)
            schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)  # expect: scheduler
            return optimizer if fault else ([optimizer], [schedule])  # expect: scheduler

    return _fit(Model(), max_epochs=3)


def automatic_clips_in_the_wrong_hook(fault):
    class Model(_Automatic):
        def on_after_backward(self):
            if fault:
                nn.utils.clip_grad_norm_(self.parameters(), 0.5)  # expect: loss-scale|clip

    return _fit(Model(), fp16=True, gradient_clip_val=None if fault else 0.5)


def manual_accumulation_needs_toggling(fault):
    class Model(_Manual):
        def training_step(self, x, index):
            for optimizer, loss_of in zip(self.optimizers(), (self.g_loss, self.d_loss), strict=True):
                if not fault:
                    self.toggle_optimizer(optimizer)
                self.manual_backward(loss_of(x) / 2)  # expect: leak
                if index % 2:
                    self.clip_gradients(optimizer, 0.5, "norm")
                    optimizer.step()  # expect: leak
                    optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    return _fit(Model())


def manual_forward_while_toggled(fault):
    class Model(_Manual):
        def training_step(self, x):
            opt_g, opt_d = self.optimizers()
            self.toggle_optimizer(opt_d)  # expect: unreached
            fake = self.G(x)  # expect: unreached
            opt_d.zero_grad()
            self.manual_backward(mse(self.D(x), 1) + mse(self.D(fake), 0))
            opt_d.step()
            self.untoggle_optimizer(opt_d)
            opt_g.zero_grad()
            self.manual_backward(mse(self.D(fake if fault else self.G(x)), 1))  # expect: unreached
            opt_g.step()  # expect: unreached

    return _fit(Model())


def manual_schedulers_are_left_to_the_trainer(fault):
    class Model(_Manual):
        def training_step(self, x):
            for optimizer, loss_of in zip(self.optimizers(), (self.g_loss, self.d_loss), strict=True):

                def closure(optimizer=optimizer, loss_of=loss_of):
                    optimizer.zero_grad()
                    self.manual_backward(loss_of(x))

                optimizer.step(closure=closure)  # expect: scheduler

        def on_train_epoch_end(self):
            for schedule in [] if fault else self.lr_schedulers():
                schedule.step()

        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return list(optimizers), [lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]  # expect: scheduler

    return _fit(Model(), max_epochs=3)


def manual_never_clears(fault):
    class Model(_Manual):
        def training_step(self, x):
            opt_g, opt_d = self.optimizers()
            if not fault:
                opt_g.zero_grad()
            self.manual_backward(self.g_loss(x))  # expect: stale-grad
            opt_g.step()  # expect: stale-grad
            opt_d.zero_grad()
            self.manual_backward(self.d_loss(x))
            opt_d.step()

    return _fit(Model(), precision="bf16-mixed")


def manual_clips_scaled_gradient(fault):
    class Model(_Manual):
        def training_step(self, x):
            for optimizer, loss_of in zip(self.optimizers(), (self.g_loss, self.d_loss), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss_of(x))
                if fault:
                    self.clip_gradients(optimizer, 0.1, "norm")  # expect: loss-scale|clip
                optimizer.step()  # expect: loss-scale|clip

        def on_before_optimizer_step(self, optimizer):
            if not fault:
                self.clip_gradients(optimizer, 0.1, "norm")

    return _fit(Model(), fp16=True)


def fabric_gan(fault):
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    G, D = gan()
    (G, opt_g), (D, opt_d) = fabric.setup(G, adam(G)), fabric.setup(D, adam(D))
    for x in batches():
        fake = G(noise())
        opt_g.zero_grad()
        opt_d.zero_grad()
        fabric.backward(mse(D(fake), 1))  # expect: leak
        opt_g.step()
        if not fault:
            opt_d.zero_grad()
        fabric.backward(mse(D(x), 1) + mse(D(fake.detach()), 0))
        fabric.clip_gradients(D, opt_d, max_norm=0.5)
        opt_d.step()  # expect: leak
    return G, D


def fabric_bypasses_its_scaler(fault):
    fabric = L.Fabric(accelerator="cpu", plugins=[L.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler())])
    net = mlp()
    plain = sgd(net, lr=1e-4)
    net, optimizer = fabric.setup(net, plain)
    for x in batches():
        fabric.backward(mse(net(x), x))  # expect: loss-scale
        (plain if fault else optimizer).step()  # expect: loss-scale
        optimizer.zero_grad()
    return net
