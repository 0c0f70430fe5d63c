"""A small convolutional network that learns the handwritten digits which come with tilegrad."""

import argparse

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager
from tilegrad.data import DeviceLoader
from tilegrad.data.dataset import Digits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    args = parser.parse_args()
    tilegrad.random.seed(0)

    (images, labels), (test_images, test_labels) = Digits().arrays, Digits(train=False).arrays
    images, test_images = (x.reshape(-1, 1, 8, 8) / 16 for x in (images, test_images))
    batches = DeviceLoader(images, labels, batch_size=64, drop_last=True)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding="same", bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        nn.MaxPool2d(2),
        *(nn.Conv2d(32, 64, 3, padding="same", bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64 * 2 * 2, 10),
    )
    gm = GradManager().attach(model.parameters())
    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9)

    for epoch in range(1, 4 if args.quick else 16):
        model.train()
        for x, y in batches:
            with gm:
                loss = F.cross_entropy(model(x), y)
                gm.backward(loss)
            optimizer.step().clear_grad()
        guesses = F.argmax(model.eval()(Tensor(test_images)), 1)
        accuracy = (guesses == Tensor(test_labels)).mean().item()
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.1%}")
    assert accuracy > 0.9, "the network has not learnt"


if __name__ == "__main__":
    main()
