"""Trains one peer in a process of its own, and prints a line of JSON after each epoch. `peers` starts it."""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from safetensors.torch import load_file

from dgcn.train.summary import peak_memory
from scripts.bench.peer_models import PEERS, stack

NOT_INSTALLED = 3
LEAST_EPOCHS = 2
"""The second loss checks the first epoch's gradients, and the second time is free of one-off costs."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="holds adjacency.npz and vertices.npz")
    parser.add_argument("weights", type=Path, help="the first ones")
    parser.add_argument("--dropout", type=float, required=True, help="if not 0, as many epochs again follow with it")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--enough", type=float, required=True, help="seconds after which no more epochs start")
    parser.add_argument("--device", type=torch.device, required=True)
    args = parser.parse_args()

    with np.load(args.folder / "vertices.npz") as arrays:
        x, y, train = (torch.from_numpy(arrays[name]).to(args.device) for name in ("x", "y", "train"))
    try:
        layers_of = partial(PEERS[args.peer][args.model], sp.load_npz(args.folder / "adjacency.npz"))
        forward, parameters = stack(layers_of, x, load_file(args.weights))
    except ImportError:
        return NOT_INSTALLED
    optimizer = torch.optim.Adam(parameters, lr=0.01, fused=args.device.type == "cuda")
    y = y[train]
    del x, layers_of

    for dropout in sorted({0, args.dropout}):  # only losses without dropout can be compared
        spent = 0.0
        for epoch in range(args.epochs):
            if epoch >= LEAST_EPOCHS and spent > args.enough:
                break
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(forward(dropout)[train], y)
            loss.backward()
            optimizer.step()
            value = loss.item()
            seconds = time.perf_counter() - start
            spent += seconds
            memory = torch.cuda.max_memory_allocated() if args.device.type == "cuda" else peak_memory()
            print(json.dumps({"dropout": dropout, "loss": value, "seconds": seconds, "memory": memory}), flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
