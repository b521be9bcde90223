"""Trains a small network with PyTorch's memory in custrata's pool."""

import torch

import custrata.torch

custrata.torch.install(limit="1GiB")  # before anything uses CUDA

model = torch.nn.Linear(64, 1, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(4096, 64, device="cuda")
for _ in range(100):
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert loss.item() < 1e-3
print(f"loss {loss.item():.1e}, at most {torch.cuda.max_memory_allocated():,} bytes")
