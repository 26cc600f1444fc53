"""A small Llama under the Hugging Face Trainer, with evaluation. See `reruns.py`."""

import peft
import reruns
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.backends.cuda.enable_cudnn_sdp(False)
# The heap walk at the exit must find the model, however late the earlier walks came.
trainers = []


def train(lora=False, bfloat16=False, batch=4, accumulation=2, **arguments):
    # A batch has as many tokens as a layer is wide, so activations and weights have equal sizes.
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    config = LlamaConfig(**sizes, vocab_size=12000, num_hidden_layers=5, use_cache=False)
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    if bfloat16:
        model.to(torch.bfloat16)
    if lora:
        adapters = peft.LoraConfig(target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    sample = dict.fromkeys(["input_ids", "labels"], torch.zeros(256, dtype=torch.long))
    arguments = TrainingArguments(
        per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, bf16=True,
        per_device_eval_batch_size=2, max_steps=3, eval_strategy="steps", eval_steps=2,
        save_strategy="no", logging_strategy="no", disable_tqdm=True, report_to=[], **arguments,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=[sample] * 64, eval_dataset=[sample] * 4)
    # The simulator's copies to the host give zeros, which this would take for the tensors' sizes.
    trainer.accelerator.pad_across_processes = lambda tensor, **_: tensor
    trainers.append(trainer)
    trainer.train()


if __name__ == "__main__":
    reruns.main(train)
