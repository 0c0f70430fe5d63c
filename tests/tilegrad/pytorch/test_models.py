"""Other libraries' models, unchanged, train as they do in PyTorch."""

from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from ...devices import ROOT, run_python
from .compare import check_outputs, check_training, without_chance

full = partial(pytest.param, marks=pytest.mark.full)

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT = TEXT | {"intermediate_size": 48}
LLAMA = BERT | {"num_key_value_heads": 2}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}


def text(batch, length):
    tokens, mask = (
        torch.randint(3, 99, (batch, length)),
        torch.ones(batch, length, dtype=torch.long),
    )
    mask[1, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", TEXT | {"bos_token_id": 1, "eos_token_id": 2}),
        ("BertForMaskedLM", BERT),
        ("LlamaForCausalLM", LLAMA),
        full("Qwen3ForCausalLM", LLAMA | {"head_dim": 8}),
        full("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}),
        full("OPTForCausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        full("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_transformers(name, settings, pytestconfig):
    kind = getattr(transformers, name)
    original = without_chance(kind(kind.config_class(**settings)))
    model = check_training(original, **text(3, 7))
    for shape in [(3, 7), *([(5, 9), (2, 11)] if pytestconfig.getoption("--full") else [])]:
        check_outputs(model.eval(), original.eval(), **text(*shape))


def from_timm(name, **settings):
    return partial(timm.create_model, name, num_classes=10, **settings)


def from_torchvision(name):
    return partial(torchvision.models.get_model, name, num_classes=10)


IMAGE_MODELS = {
    "resnet18": from_torchvision("resnet18"),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "convnext": from_timm("convnext_atto"),
    "swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, window_size=4, depths=(2, 2)),
}


@pytest.mark.parametrize("name", [x if x in ("resnet18", "vit") else full(x) for x in IMAGE_MODELS])
def test_images(name):
    original, x = without_chance(IMAGE_MODELS[name]()), torch.randn(4, 3, 64, 64)
    model = check_training(original, x)
    check_outputs(model.eval(), original.eval(), x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)


def test_an_lstm():
    original = Tagger()
    model = check_training(original, torch.randn(3, 7, 32))
    check_outputs(model, original, torch.randn(3, 5, 32))


@pytest.mark.parametrize("batch_first", [True, full(False)])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_encoder(batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=batch_first)
    original, x = nn.TransformerEncoder(layer, 2), torch.randn(3, 7, 32)
    x = x if batch_first else x.transpose(0, 1)
    causal, padding = (
        torch.ones(7, 7).triu(1).bool(),
        torch.arange(7) > torch.tensor([[6], [4], [2]]),
    )
    model = check_training(original, x, mask=causal, src_key_padding_mask=padding)
    check_outputs(model.eval(), original.eval(), x, mask=causal, is_causal=True)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_whole_transformer_and_the_weights_of_attention():
    x, y = torch.randn(7, 3, 32), torch.randn(5, 3, 32)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    check_training(nn.Transformer(32, 4, 1, 1, 48, 0.0), x, y, tgt_mask=mask)
    check_training(nn.MultiheadAttention(32, 4), y, x, x, attn_mask=torch.randn(12, 5, 7))


@pytest.mark.full
def test_the_example_fine_tunes_a_model_from_the_hub():
    run = run_python(ROOT / "examples" / "pretrained" / "from_hub.py", "--quick")
    assert run.returncode == 0 and "back in PyTorch" in run.stdout, run.stdout + run.stderr
