"""A script as people write them for a GPU. With each "cuda" replaced by "cpu", it runs anywhere."""

import sys

import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(0)
torch.cuda.set_device(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
for parameter in model.parameters():
    parameter.data = torch.from_numpy(rng.normal(0, 0.3, parameter.shape)).float()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
model = model.cuda()
scaler = torch.amp.GradScaler("cuda", init_scale=16)
x = torch.from_numpy(rng.normal(size=(64, 4))).float()
x, y = x.to("cuda", non_blocking=True), x.sum(1, keepdim=True).cuda()
for step in range(21):
    optimizer.zero_grad()
    loss = (model(x) - y + torch.zeros(64, 1, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 5 == 0:
        torch.cuda.synchronize()
        print(step, f"{loss.item():.4f}")
with torch.autocast("cuda", torch.bfloat16):
    print(model(x).dtype)
torch.save(model.state_dict(), sys.argv[1])
loaded = torch.load(sys.argv[1], map_location="cuda")
print(loaded["0.bias"].device == x.device, np.abs(model(x).detach().cpu().numpy()).mean().round(3))
print(torch.randn(3, device="cuda", generator=torch.Generator("cuda")).shape)
