"""A character GPT, written out in full. It learns a text file, or else the times tables."""

import argparse
import math
from pathlib import Path

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim, random
from tilegrad.autodiff import GradManager

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 32, 16
TABLES = "".join(f"{a} times {b} is {a * b}.\n" for a in range(2, 13) for b in range(2, 13))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        batch, length, _ = x.shape
        heads = self.qkv(x).reshape(batch, length, 3 * HEADS, -1).swapaxes(1, 2)
        mixed = F.scaled_dot_product_attention(*F.split(heads, 3, axis=1), is_causal=True)
        x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, letters):
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, letters))

    def forward(self, tokens):
        x = self.letters(tokens) + self.places(F.arange(tokens.shape[1]))
        return self.head(self.blocks(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    args = parser.parse_args()
    tilegrad.random.seed(0)

    text = args.text.read_text("utf-8") if args.text else TABLES
    if len(text) <= CONTEXT:
        parser.error(f"the text needs more than {CONTEXT} characters")
    numbers = {letter: i for i, letter in enumerate(sorted(set(text)))}
    tokens = Tensor([numbers[letter] for letter in text])
    model = GPT(len(numbers))
    gm, optimizer = GradManager().attach(model.parameters()), optim.AdamW(model.parameters(), 0.002)

    for step in range(1, 21 if args.quick else 1001):
        windows = tokens[random.randint(len(text) - CONTEXT, (BATCH, 1)) + F.arange(CONTEXT + 1)]
        with gm:
            loss = F.cross_entropy(model(windows[:, :-1]), windows[:, 1:], axis=-1)
            gm.backward(loss)
        optimizer.step().clear_grad()
        if step % 100 == 0 or step == 1:
            print(f"step {step}: loss {loss:.4f}")

    drawn, letters = tokens[None, :CONTEXT], list(numbers)
    for _ in range(200):
        chances = F.softmax(model(drawn[:, -CONTEXT:])[:, -1])
        drawn = F.concat([drawn, random.multinomial(chances, 1)], 1)
    print("".join(letters[i] for i in drawn[0].tolist()))
    assert loss < 0.8 * math.log(len(letters)), "the network has not learnt"


if __name__ == "__main__":
    main()
