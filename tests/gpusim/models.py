"""Small PyTorch models to train on the simulated GPU.

Each factory returns a `Stepper`; calling it runs one Adam training step.
"""

from collections.abc import Callable

import torch
from torch import nn


class Stepper:
    """Trains `model` on random batches, one step a call."""

    def __init__(
        self,
        model: nn.Module,
        make_batch: Callable[[], torch.Tensor],
        autocast: bool = False,
    ) -> None:
        self.model = model.cuda()
        self.make_batch = make_batch
        self.autocast = autocast
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def __call__(self) -> float:
        """Run a step and return its loss, which is 0 when no kernel really runs."""
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
            logits = self.model(self.make_batch()).flatten(0, -2)
            samples, classes = logits.shape
            labels = torch.randint(classes, (samples,), device="cuda")
            loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def mlp() -> Stepper:
    """A three-layer classifier of 28 x 28 images."""
    model = nn.Sequential(
        nn.Linear(784, 1024),
        nn.ReLU(),
        nn.Linear(1024, 1024),
        nn.ReLU(),
        nn.Linear(1024, 10),
    )
    return Stepper(model, lambda: torch.randn(64, 784).cuda())


def transformer(autocast: bool = False) -> Stepper:
    """A four-layer encoder, fed 8 sequences of 128 tokens; in bfloat16 if `autocast`."""
    vocabulary = 1000
    width = 256
    layer = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=1024, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(vocabulary, width),
        nn.TransformerEncoder(layer, num_layers=4),
        nn.Linear(width, vocabulary),
    )
    return Stepper(model, lambda: torch.randint(vocabulary, (8, 128)).cuda(), autocast)
