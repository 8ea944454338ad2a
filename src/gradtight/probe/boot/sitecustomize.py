"""Run by every Python process under the launcher, which puts this folder on PYTHONPATH.

It waits for the process to import torch, and only then loads gradtight. The interpreter may be an older
Python 3, or one without gradtight, so this file uses plain syntax and imports next to nothing.
"""

import os
import sys

TYPE_CHECKING = False  # as typing has it, which is slow to import
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))
# Read now: the program may clear its environment before it imports torch.
FOLDER = os.environ.get("GRADTIGHT_LAUNCH", "")


class AfterTorch:
    """An import finder that finds nothing itself, and starts the watcher once torch has loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    self.follow(spec.loader)
                return spec
        return None

    def follow(self, loader: "Any") -> None:
        load = loader.exec_module

        def load_and_watch(module: object) -> None:
            del loader.exec_module
            load(module)
            sys.meta_path.remove(self)
            watch()

        loader.exec_module = load_and_watch


def watch() -> None:
    try:
        import_gradtight()
        from gradtight.probe.process import watch_this_process

        watch_this_process(FOLDER)
    except Exception as error:
        # A process that outlives the launcher has nobody to tell.
        if os.path.isdir(FOLDER):
            with open(os.path.join(FOLDER, str(os.getpid()) + ".problem"), "a", encoding="utf-8") as file:
                file.write("a process of " + sys.executable + " could not be watched: " + repr(error) + "\n")


def import_gradtight() -> None:
    """Load the launcher's own copy, without exposing the other packages of its environment."""
    from importlib.util import module_from_spec, spec_from_file_location

    if "gradtight" not in sys.modules:
        spec = spec_from_file_location("gradtight", os.path.join(PACKAGE, "__init__.py"))
        assert spec and spec.loader
        sys.modules["gradtight"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gradtight"])


def run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    del sys.modules["sitecustomize"]
    # If there is none, `site` takes the ImportError as it would have without this file.
    import sitecustomize  # noqa: F401


try:
    run_the_hidden_sitecustomize()
finally:
    if FOLDER and "torch" in sys.modules:
        watch()
    elif FOLDER:
        sys.meta_path.insert(0, AfterTorch())
