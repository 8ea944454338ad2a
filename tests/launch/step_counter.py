"""A small watcher for the launcher's tests: it counts optimizer steps and notes how the process ended."""

import json

from torch.optim.optimizer import register_optimizer_step_post_hook


class StepCounter:
    def __init__(self, process):
        self.process = process
        self.steps = 0
        self.hook = register_optimizer_step_post_hook(self.count)

    def count(self, *_):
        self.steps += 1
        self.process.count_step()

    def finish(self, error):
        if self.process.settings.get("fail"):
            raise OSError("disk full")
        seen = {"steps": self.steps, "rank": self.process.rank, "error": error and str(error)}
        self.process.output.write_text(json.dumps(seen))

    def abandon(self):
        self.hook.remove()
