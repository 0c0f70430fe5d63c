"""Published weights load as they are, and give PyTorch's logits."""

import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional as T

import tilegrad

from ..devices import ROOT, run_python

EXAMPLE = ROOT / "examples" / "pretrained" / "finetune.py"


def resnet18(weights, x):
    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        names = ("running_mean", "running_var", "weight", "bias")
        x = T.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return T.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = T.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{layer}.{block}" for layer in (1, 2, 3, 4) for block in (0, 1)):
        stride = 2 if f"{at}.downsample.0.weight" in weights else 1
        y = conv_norm(x, f"{at}.conv1", f"{at}.bn1", stride).relu()
        x = conv_norm(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = (x + conv_norm(y, f"{at}.conv2", f"{at}.bn2")).relu()
    return T.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.full
def test_timms_resnet18_gives_pytorchs_logits():
    example = runpy.run_path(EXAMPLE)
    path, model = example["downloaded_weights"](), example["ResNet18"]().eval()
    assert model.load_state_dict(tilegrad.load(path)) == ([], [])
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224))
    weights = {key: x.double() for key, x in safetensors.torch.load_file(path).items()}
    expected = resnet18(weights, torch.tensor(images)).numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(model(tilegrad.Tensor(images)).numpy(), expected, rtol=0, atol=1e-3)


@pytest.mark.full
def test_the_example_trains_a_new_head():
    run = run_python(EXAMPLE, "--quick")
    assert run.returncode == 0 and "test accuracy" in run.stdout, run.stdout + run.stderr
