"""Trains a small Llama, and reports the sizes of the blocks of its parameters and state.

Its argument is `plain`, `lora` or `resumed`. It pauses inside `main`, which owns everything.
"""

import io
import sys

import peft
import torch
import transformers
from kit import pause, report


def build(mode):
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=704, num_hidden_layers=8,
        num_attention_heads=4, tie_word_embeddings=True, attn_implementation="eager",
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).cuda()
    if mode == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    return model, torch.optim.AdamW(it for it in model.parameters() if it.requires_grad)


def step(model, optimizer):
    tokens = torch.zeros(2, 64, dtype=torch.long, device="cuda")
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def sizes(model, optimizer, part):
    """The blocks of the parameters whose names have `part`, and of their state."""
    blocks = {
        block["address"]: block["size"]
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
    }
    parameters = [it for name, it in model.named_parameters() if part in name]
    state = [it for key in parameters for it in optimizer.state.get(key, {}).values() if it.is_cuda]
    return [sum(blocks[it.data_ptr()] for it in tensors) for tensors in (parameters, state)]


def main(mode):
    model, optimizer = build(mode)
    if mode == "resumed":
        state = {"step": torch.tensor(9.0)}
        saved, file = optimizer.state_dict(), io.BytesIO()
        for index, it in enumerate(model.parameters()):
            moments = {name: torch.zeros(it.shape) for name in ["exp_avg", "exp_avg_sq"]}
            saved["state"][index] = state | moments
        torch.save(saved, file)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for _ in range(4):
        step(model, optimizer)
    parts = ["", "layers", "mlp.up_proj", "q_proj"]
    report(sizes={part: sizes(model, optimizer, part) for part in parts})
    pause()


if __name__ == "__main__":
    main(sys.argv[1])
