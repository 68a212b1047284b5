"""A script as people write them for the CPU. It prints nothing that depends on random numbers."""

import copy
import ctypes
import sys
import threading

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

rng = np.random.default_rng(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def show(name, value):
    print(name, np.round(np.asarray(value, dtype=np.float64), 3).tolist())


def filled(module):
    for parameter in module.parameters():
        parameter.data.copy_(torch.from_numpy(rng.normal(0, 0.3, parameter.shape)))
    return module


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, slope):
        return torch.minimum(slope, torch.ones(slope.shape))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.Tensor(8))
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(Clipped.apply(self.body(x)) * self.gain + torch.zeros(len(x), 8))


class Noisy(torch.utils.data.Dataset):
    """It holds a tensor that the script made, and makes others."""

    rows = torch.arange(24.0).view(6, 4)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.rows[index] + torch.ones(4), index


def train():
    features = rng.normal(size=(32, 4)).astype(np.float32)
    data = TensorDataset(torch.tensor(features), torch.LongTensor(features[:, :3].argmax(1)))
    model = filled(Net()).to(device)
    optimizer, losses, total = torch.optim.Adam(model.parameters(), 0.05), [], torch.tensor(0.0)
    fast = torch.compile(model, backend="eager")
    for workers in (0, 1):
        for x, y in DataLoader(data, 8, num_workers=workers):
            optimizer.zero_grad()
            loss = F.cross_entropy(fast(x.to(device)), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            total += loss.detach()
    show("losses", [np.mean(losses[:4]), np.mean(losses[4:]), total])
    show("trained", model.eval()(torch.Tensor([[1, 0, 0, 0]])).detach().cpu().numpy())
    torch.save({"model": fast.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
    again = copy.deepcopy(model)
    saved = torch.load(sys.argv[1], map_location=device)["model"]
    again.load_state_dict({name.removeprefix("_orig_mod."): each for name, each in saved.items()})
    program = torch.export.export(again.body, (torch.ones(2, 4),))
    torch.export.save(program, sys.argv[1] + ".pt2")
    show("exported", program.module()(torch.ones(2, 4)).detach())
    for workers in (0, 1):
        show("noisy", [x.sum() for x, _ in DataLoader(Noisy(), 3, num_workers=workers)])


def alias():
    array = np.zeros(4, np.float32)
    shared, also, made = torch.from_numpy(array), torch.as_tensor(array), torch.arange(4.0)
    shared += made
    shared[made > 2] = made[:1] - 1
    torch.mul(shared, made, out=also)
    array[0] = 5
    show("host", [array, shared + made, shared.to(device)[torch.tensor([3, 2, 1, 0])]])
    seen, same = made.numpy(), made.cpu()
    seen[1] = 9
    same.mul_(2)
    ctypes.c_float.from_address(made.data_ptr()).value = 3
    show("device", [seen, made + 0])
    weight = nn.Parameter(torch.from_numpy(array))
    (weight * made).sum().backward()
    torch.optim.SGD([weight], 0.5).step()
    show("weight", array)


def rest():
    print(torch.arange(3.0) * torch.ones(3, requires_grad=True), torch.eye(2, dtype=torch.int8))
    lstm, lengths = filled(nn.LSTM(2, 2)), torch.tensor([3, 1])
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 2), lengths)
    show("packed", nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0].detach())
    show("quantized", torch.quantize_per_tensor(torch.ones(2) / 3, 0.1, 0, torch.qint8).int_repr())
    with torch.autocast("cpu"):
        print((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
    with torch.device("meta"):
        print(nn.Linear(2, 2).weight.device)
    show("seeded", torch.rand(2, generator=torch.Generator().manual_seed(1)))
    print(torch.ones(2).type(torch.LongTensor).dtype, torch.ones(2).share_memory_().is_shared())
    x = torch.ones(2)
    print(x.type(), isinstance(x, torch.FloatTensor), isinstance(x, torch.LongTensor))
    show("nested", torch.nested.nested_tensor([x, torch.FloatTensor(x)[:1]]).to_padded_tensor(0))
    thread = threading.Thread(target=lambda: show("thread", x + torch.Tensor([1, 2])))
    thread.start()
    thread.join()


if __name__ == "__main__":
    train()
    alias()
    rest()
