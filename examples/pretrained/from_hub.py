"""Fine-tunes distilgpt2 on a few lines of text, and loads the result back into PyTorch.

It needs `pip install transformers`. The first run downloads the model, 350 MB.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilegrad
from tilegrad import Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace

LINES = [
    "The launch of a kernel costs more than its arithmetic.",
    "A static trace replays the whole step as one graph.",
    "Every tile of a product is summed in a fixed order.",
    "Views share their memory, and launch nothing at all.",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    args = parser.parse_args()
    tilegrad.random.seed(0)

    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(LINES, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with torch.no_grad():
        before = original(**batch).loss.item()

    model = tilegrad.from_torch(original, batch).train()
    gm, optimizer = GradManager().attach(model.parameters()), optim.AdamW(model.parameters(), 1e-4)

    @trace(static=True)
    def step(**batch):
        with gm:
            loss = model(**batch).loss
            gm.backward(loss)
        optimizer.step().clear_grad()
        return loss

    tensors = {name: Tensor(x) for name, x in batch.items()}
    for number in range(1, 6 if args.quick else 21):
        print(f"step {number}: loss {step(**tensors):.3f}")
    after = model.eval()(**tensors).loss.item()

    original.load_state_dict(model.state_dict())
    with torch.no_grad():
        loaded = original(**batch).loss.item()
    print(f"loss before {before:.4f}, after {after:.4f}, and back in PyTorch {loaded:.4f}")
    assert after < before / 2, "the model has not learnt"
    assert abs(loaded - after) < 1e-3, "PyTorch does not agree"

    prompt = tokenizer("A static trace", return_tensors="pt")
    tokens = original.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
