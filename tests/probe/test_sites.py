from pathlib import Path

import torch

import gradtight
from gradtight._torch.pytree import map_tensors
from gradtight.probe.sites import LIBRARY_FOLDERS, author_of, call_site


def test_only_the_folders_that_train_count_as_a_library():
    folders = [path for path in Path(gradtight.__file__).parent.iterdir() if path.is_dir()]
    authors = {folder.name: author_of(str(folder / "module.py")) for folder in folders}
    assert {name for name, author in authors.items() if author != "plumbing"} == set(LIBRARY_FOLDERS)


def test_frames_of_the_torch_helpers_are_in_no_site():
    (site,) = map_tensors(lambda _: call_site(), [torch.ones(1)])
    assert [line.file for line in site.lines[:2]] == [__file__, __file__]
