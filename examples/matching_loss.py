"""Trains a small detector on drawn boxes with DETR's matching loss, as one graph a step.

The loss is that of Carion et al., "End-to-End Object Detection with Transformers" (2020), without
its overlap term. Pictures hold different numbers of objects, so the targets are padded.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quickmatch

SIDE, CLASSES, MAX_OBJECTS, QUERIES = 32, 3, 4, 8
NOTHING = CLASSES  # the label of padding, and of a query that finds no object
BOX_WEIGHT = 5


def draw_batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pictures with a channel for each class, and their objects' labels and corners."""
    labels = torch.randint(CLASSES, (size, MAX_OBJECTS))
    labels[torch.arange(MAX_OBJECTS) > torch.randint(MAX_OBJECTS, (size, 1))] = NOTHING
    near = torch.rand(size, MAX_OBJECTS, 2) * 0.6
    far = near + 0.15 + torch.rand_like(near) * 0.25
    ruler = torch.linspace(0, 1, SIDE)
    rows, columns = ((near[..., None] <= ruler) & (ruler <= far[..., None])).float().unbind(2)
    colours = F.one_hot(labels, CLASSES + 1)[..., :CLASSES].float()
    pictures = torch.einsum("boc,boy,box->bcyx", colours, rows, columns)
    return pictures, labels, torch.cat([near, far], -1)


def make_detector() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(CLASSES, 32, 4, stride=4),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(32 * (SIDE // 4) ** 2, 256),
        nn.GELU(),
        nn.Linear(256, QUERIES * (CLASSES + 1 + 4)),
        nn.Unflatten(1, (QUERIES, -1)),
    )


def matching_loss(predictions: Tensor, labels: Tensor, boxes: Tensor) -> Tensor:
    logits, guesses = predictions[..., :-4], predictions[..., -4:].sigmoid()
    is_object = labels != NOTHING
    with torch.no_grad():
        belief = logits.softmax(-1).mT.gather(1, labels[..., None].expand(-1, -1, QUERIES))
        cost = BOX_WEIGHT * torch.cdist(boxes, guesses, p=1) - belief
        # Padding costs the same with any query, so it takes those that are left over.
        _, queries = quickmatch.ops.linear_sum_assignment(cost * is_object[..., None])

    wanted = labels.new_full(logits.shape[:2], NOTHING).scatter(1, queries, labels)
    misses = (guesses.gather(1, queries[..., None].expand_as(boxes)) - boxes).abs().sum(-1)
    box_loss = (misses * is_object).sum() / is_object.sum()
    return F.cross_entropy(logits.mT, wanted) + BOX_WEIGHT * box_loss


def train(steps: int, device: str) -> list[float]:
    torch.manual_seed(0)
    detector = make_detector().to(device)
    optimizer = torch.optim.AdamW(detector.parameters(), lr=2e-3)
    losses = []
    for _ in range(steps):
        pictures, labels, boxes = (each.to(device) for each in draw_batch(64))
        loss = matching_loss(detector(pictures), labels, boxes)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    losses = train(parser.parse_args().steps, "xla")
    for step in range(0, len(losses), max(1, len(losses) // 10)):
        print(f"step {step:5}  loss {losses[step]:.3f}")
    counters = quickmatch.metrics.counters()
    graphs = counters.get("CachedCompile", 0) + counters.get("UncachedCompile", 0)
    print(f"{len(losses)} steps ran as {graphs} graphs")


if __name__ == "__main__":
    main()
