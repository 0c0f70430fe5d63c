import copy
import pickle

import pytest

from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter, Tensor, nn
from tilegrad.autodiff import GradManager, grad


class Scale(nn.Module):
    def __init__(self, factor):
        self.factor = Parameter(every(factor), "float32")

    def forward(self, x):
        return x * self.factor


class Pair(nn.Module):
    def forward(self, a, b, c):
        return a * b, {"sum": a + c, "count": 2}


class Clipped(nn.Module):
    def __init__(self):
        self.inner = Scale(2)

    def forward(self, x):
        return self.inner(x)

    def bprop(self, x, out, dout):
        return x + out * dout


def gradient(f):
    x = vector()
    with GradManager().attach(x) as gm:
        gm.backward(f(x))
    return x.grad


def firsts(grads):
    return [None if grad is None else grad.item(0) for grad in grads]


def record(seen, name):
    return lambda _, dxs, dys: seen.append((name, firsts(dxs), firsts(dys)))


def test_forward_hooks_replace_values_in_order_until_removed():
    module, seen = Scale(2), []
    handles = [
        module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1.0),
        module.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 3.0,)),
        module.register_forward_hook(lambda *arguments: seen.append(arguments)),
        module.register_forward_hook(lambda _, inputs, out: out + inputs[0]),
    ]
    assert_close(module(vector()), 9 * (X + 1))
    ((called, (given,), out),) = seen
    assert called is module
    assert_close(given, 3 * (X + 1))
    assert_close(out, 6 * (X + 1))
    assert_close(gradient(module), every(9))
    for handle in handles * 2:
        handle.remove()
    assert_close(module(vector()), 2 * X)


def test_a_hook_may_remove_itself():
    module = Scale(1)
    handle = module.register_forward_hook(lambda _, inputs, out: handle.remove() or out * 2.0)
    assert_close(module(module(vector())), 2 * X)


def test_backward_hooks_fire_for_each_call_in_reverse():
    double, triple, seen = Scale(2), Scale(3), []
    net = nn.Sequential(double, triple, double)
    for name, module in {"net": net, "double": double, "triple": triple}.items():
        module.register_backward_hook(record(seen, name))
    net(vector())
    gradient(net)
    assert seen == [
        ("double", [2], [1]),
        ("triple", [6], [2]),
        ("double", [12], [6]),
        ("net", [12], [1]),
    ]


def test_a_backward_hook_replaces_only_its_calls_share():
    module = Scale(2)
    module.register_backward_hook(lambda _, dxs, dys: (dxs[0] * 10.0,))
    module.register_backward_hook(lambda _, dxs, dys: dxs[0] + dys[0])
    x = vector()
    with GradManager().attach([x, module.factor]) as gm:
        gm.backward(module(x) + x)
    assert_close(x.grad, every(22))
    assert_close(module.factor.grad, X)


def test_what_is_untracked_or_unused_shows_as_none():
    pair, first, seen = Pair(), Scale(2), []
    pair.register_backward_hook(record(seen, "pair"))
    first.register_backward_hook(record(seen, "first"))
    with GradManager().attach(first.parameters()) as gm:
        hidden = first(vector())
        pair(hidden, hidden, hidden)  # no gradient reaches this call
        gm.backward(pair(hidden, 3.0, vector())[1]["sum"])
    assert seen == [("pair", [1, None, None], [None, 1, None]), ("first", [None], [1])]
    assert_close(first.factor.grad, X)


def test_a_second_derivative_passes_through_a_hooked_module():
    module = nn.Identity()
    module.register_backward_hook(lambda *_: None)
    assert_close(grad(grad(lambda x: module(x * x) * x))(2.0), 12)


@pytest.mark.parametrize(
    ("hook", "error", "message"),
    [
        (lambda _, dxs, dys: dxs * 2, ValueError, "Scale must return a gradient for each of the 1"),
        (lambda _, dxs, dys: dxs[0][:2], ValueError, r"Scale returned a gradient of shape \(2,\)"),
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_failing_backward_hook_leaves_the_module_and_manager_usable(hook, error, message):
    module, x = Scale(2), vector()
    gm = GradManager().attach(x)
    with module.register_backward_hook(hook), gm, pytest.raises(error, match=message):
        gm.backward(module(x))
    with gm:
        gm.backward(module(x))
    assert_close(x.grad, every(2))


def test_bprop_replaces_the_backward_and_silences_the_hooks_inside():
    net, seen = nn.Sequential(Clipped(), Scale(3)), []
    for name, module in {"parent": net, "own": net[0], "child": net[0].inner}.items():
        module.register_backward_hook(record(seen, name))
    net[0].inner.register_forward_hook(lambda *_: seen.append("forward"))
    assert_close(gradient(net), 7 * X)
    assert seen == ["forward", ("parent", [3.5], [1])]


def test_bprop_gets_zeros_for_an_unused_output():
    class Custom(Pair):
        def bprop(self, a, b, c, out, dout):
            return dout[0] + 1.0, dout[1]["sum"] * 5.0, None

    assert_close(gradient(lambda x: Custom()(x, x, x)[1]["sum"]), every(6))
    Custom.bprop = lambda *_: 1.0
    with pytest.raises(ValueError, match=r"Custom\.bprop must return a gradient for each of its 3"):
        gradient(lambda x: Custom()(x, x, x)[0])


def test_a_copy_of_a_module_has_hooks_of_its_own():
    module = Scale(1)
    handle = module.register_forward_hook(lambda _, inputs, out: out * 2.0)
    twin = copy.deepcopy(module)
    handle.remove()
    assert_close(twin(vector()), 2 * X)
    assert_close(pickle.loads(pickle.dumps(module))(vector()), X)


def test_a_tensors_hook_gets_the_whole_gradient_and_changes_what_flows_on():
    x, seen = vector(), []
    with GradManager().attach(x) as gm:
        hidden = x * 2.0
        gm.attach(hidden)
        y = hidden + hidden * 2.0
        hidden.register_hook(lambda grad: seen.append(grad.item(0)))
        hidden.register_hook(lambda grad: grad * 10.0)
        hidden.register_hook(lambda grad: grad * 0.0).remove()
        gm.backward(y)
    assert seen == [3]
    assert_close(hidden.grad, every(30))
    assert_close(x.grad, every(60))


def test_a_hook_waits_for_the_uses_before_an_attachment():
    def f(x):
        hidden = x * 1.0
        hidden.register_hook(lambda grad: grad * grad)
        early = hidden * 2.0
        gm.attach(hidden)
        return early + hidden

    x = vector()
    with GradManager().attach(x) as gm:
        gm.backward(f(x))
    assert_close(x.grad, every(9))


def test_a_hook_stays_with_the_value_before_a_write():
    def f(x):
        y = x * 1.0
        y.register_hook(lambda grad: grad + 1.0)
        y *= 3.0
        return y

    assert_close(gradient(f), every(4))


def test_a_leafs_hook_lasts_across_recordings_and_comes_before_callbacks():
    w = Parameter(X)
    handle = w.register_hook(lambda grad: grad * 2.0)
    gm = GradManager().attach(w, lambda _, grad: grad + 1.0)
    for expected in (3, 6, 8):
        with gm:
            gm.backward(w)
        assert_close(w.grad, every(expected))
        w += 1.0
        if expected == 6:
            handle.remove()
    w.register_hook(lambda grad: grad)
    assert_close(pickle.loads(pickle.dumps(w)), X + 3)


def test_misuse_of_a_tensors_hook():
    with pytest.raises(TypeError, match="only float tensors"):
        Tensor([1]).register_hook(print)
    with pytest.raises(TypeError, match="a hook must be callable"):
        vector().register_hook(None)
    with pytest.raises(ValueError, match=r"hook returned a gradient of shape \(1,\)"):
        gradient(lambda x: x.register_hook(lambda grad: grad[:1]) and x)
