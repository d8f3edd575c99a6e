"""Objectives of the kinds that users add, written against the documented protocol alone."""

import os
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from workbench.models import is_retrieval_tensor
from workbench.train import CausalLM
from workbench.train.ranks import local


class Pairs(CausalLM):
    """Match a sample's halves, with all of the global batch as negatives, in two passes."""

    per_token = False

    def forward(self, engine, batch):
        query, context = batch["input_ids"].chunk(2, dim=1)
        vectors = torch.stack(engine.model(query, None, context, None), dim=1)
        return {"vectors": vectors, "loss": (vectors * batch.get("gradient", 0)).sum()}

    def _score(self, engine, batches):
        vectors = torch.cat([output["vectors"] for output in engine.forward(batches)]).requires_grad_()
        real = torch.cat([batch["real"] for batch in batches])
        scores = vectors[:, 0] @ engine.gather_over_replicas(vectors[:, 1]).T
        scores = scores.masked_fill(~engine.gather_over_replicas(real.float()).bool(), -1e9)
        labels = engine.replica * len(vectors) + torch.arange(len(vectors))
        loss = F.cross_entropy(scores[real], labels[real], reduction="sum")
        return (
            vectors,
            loss,
            {"loss": (loss.detach(), real.sum()), "top1": ((scores.argmax(1) == labels)[real].sum(), real.sum())},
        )

    def train_step(self, engine, batches):
        vectors, loss, metrics = self._score(engine, batches)
        (loss / self.config.global_batch_size).backward()
        gradients = vectors.grad.chunk(len(batches))
        engine.forward_backward([batch | {"gradient": g} for batch, g in zip(batches, gradients, strict=True)])
        return metrics

    def evaluate(self, engine, batches):
        return self._score(engine, batches)[2]


class Neighbors(CausalLM):
    """Carries two tensors between stages, freezes most weights, and validates in two ways."""

    def is_frozen(self, name):
        return not is_retrieval_tensor(name)

    def prepare(self, batch):
        return super().prepare(batch) | {"neighbors": batch["input_ids"].flip(1).view(-1, 2, 1, 8).repeat(1, 1, 1, 2)}

    def forward(self, engine, batch, *carried):
        if "neighbors" not in batch:
            return super().forward(engine, batch, *carried)
        model = engine.model
        if engine.first:
            carried = model.embedding(batch["input_ids"]), model.embed_neighbors(batch["neighbors"])
        hidden, encoded = model.run_stage(*carried)
        return {"loss": engine.token_loss(hidden, batch["labels"])} if engine.last else (hidden, encoded)

    def evaluate(self, engine, batches):
        off = super().evaluate(engine, [{k: v for k, v in batch.items() if k != "neighbors"} for batch in batches])
        return super().evaluate(engine, batches) | {f"{name}_off": value for name, value in off.items()}


class Drift(CausalLM):
    """Reports how far two ranks' copies of each weight that both hold whole have drifted apart."""

    def train_step(self, engine, batches):
        weights = engine.model.weights()
        both = [None, None]
        dist.all_gather_object(both, {n: local(w) for n, w in weights.items() if local(w).shape == w.shape})
        gaps = [float((both[0][name] - both[1][name]).abs().max()) for name in both[0].keys() & both[1].keys()]
        return super().train_step(engine, batches) | {"drift": (np.max(gaps), 1)}


class Scripted(CausalLM):
    """Misbehaves at a step, as the environment variable TEST_FAULT says: "raise 3", "nan 3", "slow 3", ..."""

    def train_step(self, engine, batches):
        fault, _, step = os.environ.get("TEST_FAULT", "none 0").partition(" ")
        if fault == "slow" and engine.step >= int(step):
            time.sleep(0.2)
        if engine.step == int(step):
            if fault == "raise" and engine.replica == engine.replicas - 1:
                raise ZeroDivisionError("scripted fault")
            if fault == "stall":  # Longer than a kernel is given to shut down.
                time.sleep(7)
            if fault == "nan":
                engine.model.norm.weight.data.fill_(torch.nan)
            if fault == "kill-in-save":
                from workbench.store import Build

                Build.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return super().train_step(engine, batches)
