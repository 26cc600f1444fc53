"""Starts `RANKS` processes that train alike, each on its own GPU. The last one leaks."""

import os
import subprocess
import sys
import time

if "RANK" not in os.environ:
    job = os.environ | {"WORLD_SIZE": sys.argv[1], "TORCHELASTIC_RUN_ID": "uneven"}
    command = [sys.executable, *sys.argv]
    ranks = [
        subprocess.Popen(command, env=job | {"RANK": str(it)}) for it in range(int(sys.argv[1]))
    ]
    sys.exit(max([rank.wait() for rank in ranks]))

import torch
from torch import nn

rank, count = int(os.environ["RANK"]), int(sys.argv[1])
torch.cuda.set_device(rank)
model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(6)]).cuda()
optimizer, samples = torch.optim.AdamW(model.parameters()), []
# The ranks' steps overlap in time, as they would with collectives between them.
open(f"ready-{rank}", "w").close()
while not all(os.path.exists(f"ready-{it}") for it in range(count)):
    time.sleep(0.01)
for _ in range(20):
    output = model(torch.randn(4096, 2048, device="cuda"))
    time.sleep(0.02)
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == count - 1:
        samples.append(output.detach().clone())
    time.sleep(0.03)
