import copy

import numpy as np
import pytest

from tests.engine.autodiff.values import X, assert_close, vector
from tilegrad import Parameter, Tensor, nn
from tilegrad.autodiff import GradManager


class Leaf(nn.Module):
    def __init__(self):
        self.options = {"depth": 1}
        super().__init__()
        self.weight, self.bias, self.steps = Parameter(X), Parameter(X + 1), Tensor(0)

    def forward(self, x):
        return x * self.weight + self.bias


class Tree(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [Leaf(), {"last": Leaf()}]
        self.layers[1]["last"].weight = self.layers[0].weight
        self.register_buffer("cache", vector(), persistent=False)


def keys(pairs):
    return [key for key, _ in pairs]


def test_members_go_by_sorted_name_and_shared_ones_count_once():
    tree = Tree()
    assert keys(tree.named_parameters()) == [
        "layers.0.bias",
        "layers.0.weight",
        "layers.1.last.bias",
    ]
    assert keys(tree.named_buffers()) == ["cache", "layers.0.steps", "layers.1.last.steps"]
    assert keys(tree.named_modules()) == ["", "layers.0", "layers.1.last"]
    assert tree.parameters(recursive=False) == []
    long = nn.Sequential(*(nn.Identity() for _ in range(11)))
    assert keys(long.named_children())[:4] == ["0", "1", "10", "2"]


def test_the_state_has_both_keys_of_a_tied_weight_and_no_transient_buffer():
    state = Tree().state_dict()
    assert {"layers.0.weight", "layers.1.last.weight"} < set(state) and "cache" not in state
    with pytest.raises(ValueError, match="read-only"):
        state["layers.0.weight"][0] = 1


def test_loading_changes_all_or_nothing():
    leaf = Leaf()
    with pytest.raises(ValueError, match=r"weight needs the shape \(3,\), got \(2,\)"):
        leaf.load_state_dict({"bias": X, "steps": 1, "weight": X[:2]})
    with pytest.raises(KeyError, match="missing keys: steps, weight; unexpected keys: other"):
        leaf.load_state_dict({"bias": X, "other": X})
    assert_close(leaf.bias, X + 1)
    state = {"bias": X.reshape(1, 3, 1, 1), "other": X, "num_batches_tracked": 1}
    assert leaf.load_state_dict(state, strict=False) == (["steps", "weight"], ["other"])
    assert_close(leaf.bias, X)


def test_a_deep_copy_is_independent_and_stays_tied():
    tree = Tree()
    twin = copy.deepcopy(tree)
    twin.layers[0].weight += 1.0
    assert_close(twin.layers[1]["last"].weight, X + 1)
    assert_close(tree.layers[0].weight, X)


def test_a_parameter_cannot_be_replaced_by_a_plain_tensor():
    with pytest.raises(TypeError, match=r"Leaf\.weight is a Parameter"):
        Leaf().weight = vector()


def test_train_goes_through_a_childs_own_train_and_survives_a_cycle():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    net = nn.Sequential(Leaf(), Frozen(Leaf()))
    net[0].parent = net
    assert [module.training for module in net.train().modules()] == [True, True, False, False]
    assert not any(module.training for module in net.eval().modules())


def test_astype_keeps_the_objects_and_leaves_integers():
    leaf = Leaf()
    weight, gm = leaf.weight, GradManager().attach(leaf.parameters())
    with gm:
        gm.backward(leaf(vector()))
    assert leaf.astype("float16").to(weight.device) is leaf and leaf.weight is weight
    assert (weight.dtype, weight.grad.dtype, leaf.steps.dtype) == (np.float16, np.float16, np.int32)
    leaf.astype("float32")
    with gm:
        gm.backward(leaf(vector()))
    assert_close(weight.grad, 2 * X)
    with pytest.raises(TypeError, match="needs a float dtype"):
        leaf.astype("int32")


def test_sequential_by_position_name_and_slice():
    first, second = Leaf(), nn.Identity()
    net = nn.Sequential({"z": first, "a": second})
    assert list(net) == [first, second] and net.z is net[0] and list(net[1:]) == [second]
    net[1] = first
    assert_close(net(vector()), (X * X + X + 1) * X + X + 1)
    with pytest.raises(TypeError, match="takes modules one by one, got list"):
        nn.Sequential([first])


def test_to_moves_parameters_gradients_and_buffers(gpu):
    leaf = Leaf()
    leaf.weight.grad = vector()
    tensors = [*leaf.parameters(), *leaf.buffers()]
    assert leaf.to("cpu") is leaf
    assert all(x.device == "cpu" for x in [*tensors, leaf.weight.grad])
    assert_close(leaf.to(gpu).weight.grad, X)
    assert all(x.device is gpu for x in [*tensors, leaf.weight.grad])


def holding(shape, dtype="float32"):
    module = nn.Module()
    module.weight = Parameter(np.zeros(shape), dtype)
    return module


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        ((6,), (2, 3)),
        ((12,), (1, 2, 3, 2, 1)),
        ((2, 2, 2, 3), (4, 2, 3)),
        ((4, 2, 3), (2, 2, 2, 3)),
        ((2, 2, 1, 3, 3), (4, 1, 3, 3)),
    ],
)
def test_flattened_norms_and_grouped_weights_load(saved, own):
    module, values = holding(own), np.arange(np.prod(own))
    module.load_state_dict({"weight": values.reshape(saved)})
    np.testing.assert_array_equal(module.weight.numpy(), values.reshape(own))


@pytest.mark.parametrize(
    ("saved", "own"), [((3, 2), (2, 3)), ((2, 3), (6,)), ((4, 2, 3, 3), (2, 4, 3, 3))]
)
def test_other_shapes_of_the_same_size_do_not_load(saved, own):
    with pytest.raises(ValueError, match="needs the shape"):
        holding(own).load_state_dict({"weight": np.zeros(saved)})


def test_loading_checks_what_it_is_given():
    module = holding(1, "float16")
    with pytest.raises(OverflowError, match=r"weight: the value .* does not fit in float16"):
        module.load_state_dict({"weight": Tensor([1e6])})
    with pytest.raises(TypeError, match=r"needs a dict.* got str"):
        module.load_state_dict("model.pkl", strict=False)
    assert module.load_state_dict({"weight": None, 0: X}, strict=False) == (["weight"], ["0"])


def test_sequential_prints_in_its_order_and_deletes():
    shared = nn.Identity()
    net = nn.Sequential({"z": shared, "a": nn.Flatten(), 7: shared})
    assert repr(net).split()[1:-1:2] == ["(z):", "(a):", "(7):"]
    del net[1]
    assert list(net) == [shared, shared] and not hasattr(net, "a")
    del net[:]
    assert net.children() == []


def test_a_slice_of_a_sequential_keeps_its_class_and_mode():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(Leaf(), Leaf())

    class Chain(nn.Sequential):
        pass

    part = Chain(Leaf(), Leaf()).eval()[1:]
    assert type(part) is Chain and not part.training
    assert keys(Block()[1:].named_children()) == ["1"]


def test_sequential_refuses_what_would_break_it():
    with pytest.raises(ValueError, match="cannot be named 'forward'"):
        nn.Sequential({"forward": Leaf()})
    with pytest.raises(TypeError, match="got function"):
        nn.Sequential(Leaf())[0] = lambda x: x
