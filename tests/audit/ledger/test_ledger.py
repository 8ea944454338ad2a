import gc
import tracemalloc

import pytest

from gradtight.audit import events as e
from gradtight.audit.summary import summarise
from tests.audit.story import Story, network, optimizer


def never_cleared(story, opt, net):
    story.backward(10, net)
    story.step(11, opt, norm=1.0)


def a_new_optimizer_each_time(story, opt, net):
    latent = network("latent")
    inner = optimizer("inner", latent)
    story.update(20, inner, latent | net)
    story.update(10, opt)
    story.tell(e.Freed(inner))
    for param in latent:
        story.tell(e.Freed(param))


@pytest.mark.parametrize("iteration", [never_cleared, a_new_optimizer_each_time])
def test_memory_does_not_grow_with_the_run(iteration):
    story, net = Story(), network("net")
    opt = optimizer("opt", net)
    sizes = []
    tracemalloc.start()
    for count in (300, 1000):
        for _ in range(count):
            iteration(story, opt, net)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000
    assert not any("failed" in line for line in summarise(story.ledger, story.judge).unchecked)


def test_only_a_new_pattern_asks_for_a_full_trace():
    story, net = Story(), network("net")
    opt = optimizer("opt", net)
    story.update(10, opt)
    (site, *_), *_ = story.ledger.history.losses
    story.clear(10, opt)
    assert not story.tell(e.Backward(site, net))
    assert story.tell(e.Backward(site, frozenset()))
