"""Activation checkpointing gives the gradients of the same passes without it, in any order."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fp8kit.torch import scaling_state

from support.training import STOCHASTIC, Square, assert_same, batch, mlp, step

reentrant = functools.partial(checkpoint, use_reentrant=True)
by_hooks = functools.partial(checkpoint, use_reentrant=False)
compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
selective = functools.partial(
    by_hooks,
    context_fn=lambda: create_selective_checkpoint_contexts(
        [torch.ops.fp8kit.multiply_operands.default]
    ),
)


def twice(block):
    """The same layers in two segments."""
    return lambda x: block(block(x))


def wrapped(how, block):
    return lambda x: how(block, x)


WAYS = {
    "reentrant": lambda f: twice(wrapped(reentrant, f)),
    "by hooks": lambda f: twice(wrapped(by_hooks, f)),
    "selective": lambda f: twice(wrapped(selective, f)),
    "each kind in turn": lambda f: lambda x: by_hooks(f, reentrant(f, x)),
    "reentrant in reentrant": lambda f: wrapped(reentrant, twice(wrapped(reentrant, f))),
    "reentrant in hooks": lambda f: wrapped(by_hooks, twice(wrapped(reentrant, f))),
    "hooks in reentrant": lambda f: wrapped(reentrant, twice(wrapped(by_hooks, f))),
    "hooks in hooks": lambda f: wrapped(by_hooks, twice(wrapped(by_hooks, f))),
    "compiled in reentrant": lambda f: twice(wrapped(reentrant, compiled(f))),
    "compiled in hooks": lambda f: twice(wrapped(by_hooks, compiled(f))),
    "compiled": lambda f: compiled(twice(wrapped(by_hooks, f))),
}
# A number is a batch's forward pass the first time that it comes, and then its backward pass.
ORDERS = {
    "one at a time": [0, 0, 1, 1, 2, 2],
    "forward passes first": [0, 0, 1, 2, 3, 1, 2, 3],
    "pipeline": [0, 1, 2, 0, 3, 1, 4, 2, 3, 4],
    "newest first": [0, 1, 1, 2, 3, 3, 2, 0],
}


def train(way, order, recipe="delayed", backward=torch.Tensor.backward):
    """Every batch is larger than the last, so that each backward pass changes the scales."""
    torch.compiler.reset()
    model, waiting, found = mlp(recipe), {}, []
    model[1].inplace = False  # selective checkpointing keeps the products
    run = way(lambda x: Square.apply(model(x.tanh() * x)))
    for number in order:
        if number in waiting:
            x, y = waiting.pop(number)
            model.zero_grad()
            backward(y, y.detach().sin())
            found.append([y.detach(), x.grad, *(each.grad for each in model.parameters())])
        else:
            x = (batch(3 * number) * 1.3**number).requires_grad_()
            waiting[number] = x, run(x)
    return found, scaling_state(model)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_passes_in_any_order(way, order):
    assert_same(train(way, order), train(twice, order))


@pytest.mark.parametrize("nodes_made", [0, 5000])
@pytest.mark.parametrize("way", [name for name in WAYS if "compiled" not in name])
def test_backward_passes_in_their_own_thread(way, nodes_made):
    """As on a GPU. That thread's node numbers may be lower or higher than the forward pass's."""
    order, x = ORDERS["pipeline"], batch(0).requires_grad_()
    with ThreadPoolExecutor(1) as host, ThreadPoolExecutor(1) as device:

        def backward(y, gradient):
            device.submit(y.backward, gradient).result()

        device.submit(lambda: [-x for _ in range(nodes_made)]).result()
        found = host.submit(train, WAYS[way], order, backward=backward).result()
    assert_same(found, train(twice, order))


@pytest.mark.parametrize("way", ["reentrant", "by hooks"])
def test_stochastic_rounding(way):
    order = ORDERS["pipeline"]
    assert_same(train(WAYS[way], order, STOCHASTIC), train(twice, order, STOCHASTIC))


@pytest.mark.parametrize("way", ["reentrant", "by hooks"])
def test_saved_tensors_that_are_copied(way):
    """As when they are offloaded from a GPU."""
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_same(train(WAYS[way], ORDERS["pipeline"]), train(twice, ORDERS["pipeline"]))


@pytest.mark.parametrize("mode", [nn.Module.train, nn.Module.eval])
@pytest.mark.parametrize("how", [reentrant, by_hooks])
def test_one_loss_of_passes_with_different_histories(how, mode):
    def gradients(how):
        model, inputs, loss = mlp("delayed"), [batch(0).requires_grad_() for _ in range(3)], 0
        for size, x in enumerate(inputs, 1):
            loss = loss + how(mode(model), x).square().sum()
            model.train()(batch(1) * 1.3 * size).sum().backward()
            with torch.no_grad():
                model(x)
        mode(model)
        loss.backward()
        return [x.grad for x in inputs]

    assert_same(gradients(how), gradients(lambda model, x: model(x)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("way", [name for name in WAYS if name != "compiled"])
def test_a_rerun_in_the_other_mode_is_refused(way, training):
    torch.compiler.reset()
    model = mlp("delayed").train(training)
    model[1].inplace = False
    y = WAYS[way](model)(batch(0).requires_grad_())
    with torch.no_grad():
        model.train(not training)(batch(1))
    with pytest.raises(RuntimeError, match="in another mode"):
        y.sum().backward()


def validation_in_between(model, how, x):
    y = how(model, x)
    with torch.no_grad():
        model.eval()(x)
    model.train()
    return y


def both_modes_in_one_function(model, how, x):
    return how(lambda x: model.eval()(x) + model.train()(x), x)


def both_modes_in_one_loss(model, how, x):
    return model.eval()(x) + how(model.train(), x)


def an_unused_branch_after_validation(model, how, x):
    with torch.no_grad():
        model.eval()(x)
    model.train()
    return how(lambda x: (hidden := model[0](x).sin(), model[2](hidden)), x)[0]


@pytest.mark.parametrize("how", [reentrant, by_hooks])
@pytest.mark.parametrize(
    "run",
    [
        validation_in_between,
        both_modes_in_one_function,
        both_modes_in_one_loss,
        an_unused_branch_after_validation,
    ],
)
def test_changes_of_mode_that_a_rerun_follows(run, how):
    def gradients(how):
        model = mlp("delayed")
        return [step(model, batch(n), functools.partial(run, model, how))[:4] for n in range(3)]

    assert_same(gradients(how), gradients(lambda function, x: function(x)))


@pytest.mark.parametrize("how", [reentrant, by_hooks])
def test_training_goes_on_in_another_thread(how):
    def gradients(how):
        model, found = mlp("delayed"), []

        def step(size):
            how(model, x := (batch(0) * size).requires_grad_()).square().sum().backward()
            found.append(x.grad)

        for size in (1, 1.3, 1.7):
            step(size)
            (thread := threading.Thread(target=step, args=(size * 1.1,))).start()
            thread.join()
        assert len(found) == 6
        return found

    assert_same(gradients(how), gradients(lambda model, x: model(x)))


@pytest.mark.parametrize("steps", [64, 65])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_forward_pass_that_is_too_old_to_repeat_is_refused(is_checkpointed, steps):
    model, x = mlp("delayed"), batch(0)[0, 0].requires_grad_()
    y = by_hooks(model, x) if is_checkpointed else model(x)
    for _ in range(steps):
        reentrant(model, x).sum().backward()
    refusal = pytest.raises(RuntimeError, match="after more than 64 training steps")
    with refusal if is_checkpointed and steps > 64 else contextlib.nullcontext():
        y.sum().backward()
