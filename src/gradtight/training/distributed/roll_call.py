"""Finding out whether all ranks call an Updater that no wrapper ties to them.

All of them train a temperature, and rank 0 alone may train a probe. A collective cannot tell these apart without
waiting for ever, so each rank that comes signs in at the job's key-value store.
"""

import time
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from gradtight.errors import GradtightError
from gradtight.training.distributed.rank_group import RankGroup

# Ranks that train together are moments apart. The wait is paid once, while the others wait within their time limit.
WAIT_SECONDS = 20.0
_POLL_SECONDS = 0.01
_ALL = "all"

# For each job, how many Updaters of each description all ranks have called.
_joined: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


def all_ranks_call(group: RankGroup, owner: str, description: str) -> bool:
    """False if this rank is the only one. A rank that comes after another has gone on alone is refused."""
    job: Any = dist.group.WORLD
    store, joined, me = job.get_group_store(), _joined.setdefault(job, Counter()), str(dist.get_rank())
    name = f"gradtight/{group.ranks}/{owner}/{description}"
    key = f"{name}/{joined[name]}"
    if not store.check([key]) and store.add(f"{key}/ranks", 1) >= group.size:
        store.compare_set(key, "", _ALL)
    deadline = time.monotonic() + min(WAIT_SECONDS, group.time_limit().total_seconds() / 2)
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    outcome = store.compare_set(key, "", me).decode()  # The first to write decides.
    if outcome not in (_ALL, me):
        raise GradtightError(
            f"{owner} has no parameter in a DDP or FSDP2 module, and rank {outcome} has begun to train it alone, as "
            "not all ranks had called it by then. To train it together, call dist.barrier() before its first step. "
            "For a copy of each rank's own, give DDP a process group of that one rank."
        )
    joined[name] += outcome == _ALL
    return bool(outcome == _ALL)
