"""Records `qwen-checkpointed.trace` on a GPU: `python record_checkpointed.py FILE`.

The program trains a Qwen2 model with random weights, gradient checkpointing, a vocabulary of
151,936 and batches of varying shape, under PyTorch's own allocator.
"""

import random
import sys
from pathlib import Path

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

VOCABULARY = 151_936

torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000)
config = Qwen2Config(
    vocab_size=VOCABULARY,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=12,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)
with torch.device("cuda"):
    model = Qwen2ForCausalLM(config)
model.gradient_checkpointing_enable()
model.train()
optimizer = torch.optim.AdamW(model.parameters())
shapes = random.Random(1)
for _ in range(8):
    shape = (shapes.randint(2, 6), shapes.randint(256, 1024))
    tokens = torch.randint(VOCABULARY, shape, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

lines, numbers, count = [], {}, 0
for event in torch.cuda.memory._snapshot()["device_traces"][0]:
    if event["action"] == "alloc":
        lines.append(f"+{event['size']}\n")
        numbers[event["addr"]] = count
        count += 1
    elif event["action"] == "free_completed":
        lines.append(f"-{numbers.pop(event['addr'])}\n")
Path(sys.argv[1]).write_text("".join(lines))
