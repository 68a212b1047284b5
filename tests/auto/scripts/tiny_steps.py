"""Steps too small to gain from a compiler. Says on stderr whether its tensors are on the host."""

import sys

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

random = numpy.random.default_rng(0)


def noise(*shape):
    return torch.tensor(random.normal(size=shape).tolist())


def network(width):
    model = nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 4)
    )
    for parameter in model.parameters():
        parameter.data = noise(*parameter.shape) / 4
    return model, torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


(actor, actor_optimizer), (critic, critic_optimizer) = network(6), network(8)
inputs, table, shared = noise(8, 4), torch.zeros(3, 4), torch.zeros(4)
column, array, dataset = table[:, 1], shared.numpy(), TensorDataset(inputs)
first_device = inputs.device
print(inputs.is_cpu, file=sys.stderr)

for _ in range(500):
    # The actor's graph still awaits its backward pass when the critic's step ends.
    actions = checkpoint(actor, inputs, use_reentrant=False)
    critic_optimizer.zero_grad()
    (critic(actions.detach()) - inputs).square().mean().backward()
    critic_optimizer.step()
    actor_optimizer.zero_grad()
    loss = (critic(actions) + inputs).square().mean()
    loss.backward()
    actor_optimizer.step()
    column += 1
    array[0] += 1
    shared[1] += shared[0] / 1000
print(inputs.is_cpu, actor[0].weight.grad.is_cpu, file=sys.stderr)
print(f"{loss.item():.4f} {actor[1].running_var.sum():.4f}", actor[1].num_batches_tracked)
inputs[0, 0] = 5
print(table.sum(0).tolist(), f"{array[1]:.2f}", dataset[0][0][0].item())

late = torch.ones(8, 4, device=first_device)
print(f"{(actor(late * inputs) + late).abs().sum():.3f}", torch.ones(1).is_cpu or "")

larger, _ = network(64)
result = larger(inputs)
print(f"{result.abs().mean():.4f}")
print(result.is_cpu, file=sys.stderr)
