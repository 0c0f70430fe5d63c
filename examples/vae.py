"""A variational autoencoder that learns to draw the handwritten digits which come with tilegrad."""

import argparse

import tilegrad
import tilegrad.functional as F
from tilegrad import nn, optim, random
from tilegrad.autodiff import GradManager
from tilegrad.data import DeviceLoader
from tilegrad.data.dataset import Digits

PIXELS, HIDDEN, LATENT, BATCH = 64, 128, 8, 64
SHADES = " .:+#@"


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENT)
        )
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, PIXELS)
        )

    def forward(self, x):
        """The negative evidence lower bound, in nats a picture."""
        mean, log_variance = F.split(self.encoder(x), 2, axis=1)
        code = mean + F.exp(log_variance * 0.5) * random.normal(size=mean.shape)
        mismatch = F.binary_cross_entropy(self.decoder(code), x, reduction="sum")
        divergence = 0.5 * (mean**2 + F.exp(log_variance) - log_variance - 1).sum()
        return (mismatch + divergence) / len(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    args = parser.parse_args()
    tilegrad.random.seed(0)

    images, _ = Digits().arrays  # (N, 8, 8, 1), from 0 to 16
    batches = DeviceLoader(images.reshape(-1, PIXELS) / 16, batch_size=BATCH, drop_last=True)
    model = VAE()
    gm, optimizer = GradManager().attach(model.parameters()), optim.Adam(model.parameters(), 0.003)

    for epoch in range(1, 11 if args.quick else 201):
        for (x,) in batches:
            with gm:
                loss = model(x)
                gm.backward(loss)
            optimizer.step().clear_grad()
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {loss:.2f}")

    drawn = F.sigmoid(model.decoder(random.normal(size=(6, LATENT)))).numpy().reshape(-1, 8, 8)
    for rows in (drawn * (len(SHADES) - 1)).round().astype(int).swapaxes(0, 1):
        print("".join(SHADES[shade] * 2 for shade in rows.flat))
    assert loss < 28, "the network has not learnt"


if __name__ == "__main__":
    main()
