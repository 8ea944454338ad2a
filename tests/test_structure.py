"""The rules of the source's layout that neither ruff nor import-linter can state."""

import ast
import re
from pathlib import Path

import pytest

import gradtight

SOURCE = Path(gradtight.__file__).parent
MOST_FILES = 18
# One entry for each rule, so these grow with the rules and are never read as a whole.
LISTS_OF_RULES = {"audit/rules", "report/rules"}

# They hold torch's private names, each with its reason. FSDP2's make sense only beside the code that drives it.
HOMES = ("_torch/", "training/distributed/fsdp.py")
PYTHONS_OWN = {
    "_getframe",  # sys: documented, and far quicker than inspect.stack
    "_exit",  # os: documented
    *("_asdict", "_fields", "_replace"),  # a named tuple's public methods
    "_torch",  # our own package
}
# Other libraries' private names, in the one file that adapts to each.
ADAPTERS = {
    "launch/exits.py": {"_bootstrap", "_target"},  # multiprocessing runs no exit hook in a child
    "launch/threads.py": {"_invoke_excepthook"},  # threading's, whoever owns the public hook
    "recipes/hifigan/exchange/layouts.py": {"_u", "_v"},  # keys of spectral norm in a state dict, which files hold
    "training/updater/adapters.py": {
        *("_FabricOptimizer", "_optimizer", "_strategy", "_in_fabric_backward", "_trainer"),  # Lightning's precision
    },
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def names_used(node, classes):
    if isinstance(node, ast.Attribute) and is_private(node.attr):
        return [] if ast.unparse(node.value) in {"self", "cls", "super()", *classes} else [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
        return ".".join(paths).split(".")
    # As `getattr`, a patch or `sys.modules` takes them.
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
        return node.value.split(".")
    return []


def private_names(text):
    """Each with its line. The classes that the file defines are its own, and so are their attributes."""
    nodes = list(ast.walk(ast.parse(text)))
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    harmless = {string for node in nodes for string in harmless_strings(node)}
    used = {(name, node.lineno) for node in nodes if node not in harmless for name in names_used(node, classes)}
    return sorted((name, line) for name, line in used if is_private(name) and name not in classes | PYTHONS_OWN)


def harmless_strings(node):
    """A piece of a public name, as in `name.endswith("_like")`, or an object's own attribute in `__getstate__`."""
    is_suffix = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix")
    if is_suffix or (isinstance(node, ast.FunctionDef) and node.name == "__getstate__"):
        return [part for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x.grad._version", ["_version"]),
        ("self.reducer._reset_state()", ["_reset_state"]),
        ("from torch.nn.modules.batchnorm import _NormBase", ["_NormBase"]),
        ("from torch._dynamo import config", ["_dynamo"]),
        ("import torch._C", ["_C"]),
        ("getattr(node, '_saved_dim', None)", ["_saved_dim"]),
        ("getattr(node, f'_saved_{name}')", ["_saved_"]),
        ("sys.modules.get('torch._dynamo.eval_frame')", ["_dynamo"]),
        ("self._own, super()._own, x.__dict__, sys._getframe(), name.endswith('_like')", []),
    ],
)
def test_each_way_to_spell_a_private_name_is_found(text, expected):
    assert [name for name, _ in private_names(text)] == expected


def test_private_names_stay_in_their_corner():
    files = {path.relative_to(SOURCE).as_posix(): path for path in sorted(SOURCE.rglob("*.py"))}
    strays = [
        f"{file}:{line}: {name}"
        for file, path in files.items()
        if not file.startswith(HOMES)
        for name, line in private_names(path.read_text(encoding="utf-8"))
        if name not in ADAPTERS.get(file, ())
    ]
    assert set(ADAPTERS) <= set(files)
    assert not strays, "Declare torch's in gradtight/_torch, and give ours a public name:\n" + "\n".join(strays)


def test_no_folder_is_a_heap():
    folders = [SOURCE, *(path for path in SOURCE.rglob("*") if path.is_dir() and path.name != "__pycache__")]
    counts = {each.relative_to(SOURCE).as_posix(): sum(path.is_file() for path in each.iterdir()) for each in folders}
    assert not {name: count for name, count in counts.items() if count > MOST_FILES and name not in LISTS_OF_RULES}
