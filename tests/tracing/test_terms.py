import torch

from gradtight._torch.node_kinds import operation
from gradtight._torch.nodes import input_nodes
from gradtight.tracing.terms import loss_sum, split_sum


def test_terms_come_in_written_order_and_as_often_as_they_are_added():
    x = torch.ones((), requires_grad=True)
    first, second = x.sin(), x.exp()

    def summands(node, depth):
        return [(child, depth + 1) for child in input_nodes(node)] if operation(node) == "Add" else None

    terms = split_sum([((first + second + first).grad_fn, 0)], summands)
    assert [(operation(node), depth) for node, depth in terms] == [("Sin", 2), ("Exp", 2), ("Sin", 1)]


def test_the_sum_ends_at_a_weight_for_each_element_or_a_weight_of_zero():
    x = torch.ones(3, requires_grad=True)
    loss = 2 * x.sin().mean() + (torch.arange(3.0) * x.exp()).sum() + 0 * x.cos().sum()
    assert {operation(node) for node in loss_sum([loss.grad_fn])} == {"Add", "Mul", "Mean", "Sum", "Sin"}
