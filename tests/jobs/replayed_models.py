"""Training jobs to replay, each with the changes that `--optimize` can name. See `reruns.py`."""

import contextlib
import random
import sys

import reruns
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
VOCABULARY = 5000


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 320)
        layers = [nn.TransformerEncoderLayer(320, 5, 1200, batch_first=True) for _ in range(4)]
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(320, VOCABULARY)
        self.checkpoints = False

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return self.head(x)


class Gpt(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"vocab_size": VOCABULARY, "n_embd": 384, "n_layer": 3, "n_head": 6}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def mlp():
    widths = [3000, 5000, 4100, 2500]
    pairs = zip(widths, widths[1:], strict=False)
    return nn.Sequential(*[it for a, b in pairs for it in (nn.Linear(a, b), nn.GELU())])


def wide():
    """Its forward pass makes a large temporary, so that is where its peak is."""
    return nn.Sequential(nn.Upsample(scale_factor=1500), nn.MaxPool1d(1500), mlp(), nn.Flatten())


def cnn():
    def stage(a, b):
        return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)]
    return nn.Sequential(*stage(3, 24), *stage(24, 48), *stage(48, 96), *head)


def tokens(batch, length=200):
    return torch.zeros(batch, length, dtype=torch.long, device="cuda")


def on_side_stream(stream, batch):
    """Augments the images on a stream of their own, as a prefetcher does."""
    with torch.cuda.stream(stream):
        images = torch.empty(batch, 3, 400, 400, device="cuda").flip(3)[..., :100, :100] * 2
    torch.cuda.current_stream().wait_stream(stream)
    return images


def job(name):
    """Returns the model's class, and what makes a batch of a given size."""
    lengths, stream = random.Random(1), torch.cuda.Stream()
    return {
        "mlp": (mlp, lambda batch: torch.empty(batch, 3000, device="cuda")),
        "wide": (wide, lambda batch: torch.empty(batch, 1, 3000, device="cuda")),
        "encoder": (Encoder, tokens),
        "autocast": (Encoder, tokens),
        "ragged": (Encoder, lambda batch: tokens(batch, lengths.randint(40, 400))),
        "gpt": (Gpt, tokens),
        "side_stream": (cnn, lambda batch: on_side_stream(stream, batch)),
    }[name]


def train(name, batch, steps=3, change=None):
    build, make_batch = job(name)
    with torch.device("cuda"):
        model = build()
    model.checkpoints = change == "checkpointing"
    optimizer = torch.optim.Adam(model.parameters(), foreach=change != "no_foreach")
    precision = contextlib.nullcontext()
    if name == "autocast":
        precision = torch.autocast("cuda", torch.bfloat16)
    kept = []
    for _ in range(steps):
        if change == "zero_grad_first":
            optimizer.zero_grad()
        inputs = make_batch(batch)
        with precision:
            logits = model(inputs)
            labels = torch.zeros(logits.shape[:-1].numel(), dtype=torch.long, device="cuda")
            loss = cross_entropy(logits.flatten(0, -2), labels)
        if change == "leak":
            kept.append(logits.detach())
        if change == "free_stale":
            del logits
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    if "gpt" in sys.argv[1]:
        # The import takes seconds, so it is done once, before the forks.
        import transformers.models.gpt2.modeling_gpt2  # noqa: F401
    reruns.main(train)
