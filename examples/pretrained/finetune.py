"""Teaches a pretrained ResNet-18 the handwritten digits, with a new head on frozen layers.

The weights are those of timm/resnet18.a1_in1k, 47 MB, which the first run downloads.
"""

import argparse
import os
import urllib.request
from pathlib import Path

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager
from tilegrad.data import DeviceLoader
from tilegrad.data.dataset import Digits

URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilegrad").expanduser()


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def downloaded_weights():
    path = CACHE / "resnet18.a1_in1k.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        urllib.request.urlretrieve(URL, partial)
        partial.replace(path)
    return path


def as_photos(digits):
    """(N, 8, 8, 1) from 0 to 16 -> (N, 3, 64, 64), scaled as ImageNet's photos are."""
    grey = F.interpolate(digits.reshape(-1, 1, 8, 8) / 16, (64, 64))
    return F.broadcast_to((grey - 0.45) / 0.225, (len(grey), 3, 64, 64))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="a copy of the weights, to use instead")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    args = parser.parse_args()
    tilegrad.random.seed(0)

    model = ResNet18().eval()  # so that batch norm keeps the statistics that it came with
    model.load_state_dict(tilegrad.load(args.weights or downloaded_weights()))
    for parameter in model.parameters():
        parameter.requires_grad = False
    model.fc = nn.Linear(512, 10)
    gm, optimizer = GradManager().attach(model.parameters()), optim.Adam(model.parameters(), 0.01)

    test_images, test_labels = Digits(train=False).arrays
    batches = DeviceLoader(*Digits().arrays, batch_size=32, drop_last=True)
    for epoch in range(1, 2 if args.quick else 6):
        for x, y in batches:
            with gm:
                loss = F.cross_entropy(model(as_photos(x)), y)
                gm.backward(loss)
            optimizer.step().clear_grad()
        accuracy = F.topk_accuracy(model(as_photos(Tensor(test_images))), test_labels).item()
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.1%}")
    assert accuracy > 0.75, "the new head has not learnt"


if __name__ == "__main__":
    main()
