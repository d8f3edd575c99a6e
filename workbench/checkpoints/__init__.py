"""Checkpoints of every format as one stream of named whole tensors, under the names of ``workbench.models``.

Reading, from our folders and runs, Megatron-LM's checkpoints, Hugging Face folders and hub names:

    source = open_checkpoint(anything)      # reads no weights; a run gives its last whole checkpoint
    source.format, source.path, source.config, source.tokenizer     # a folder with the tokenizer's files, or None
    source.info                             # CheckpointInfo: config, step, layout, counters, state
    source.tensor(name, config)             # one whole tensor, fitted to that config's padding and positions
    source.load_into(model.weights(), config)       # parameters or DTensors, of the model or of one stage
    load_model(anything)
    retrofit(gpt, ...), as_biencoder(bert, ...)     # sources of a new kind; .fresh lists their untrained tensors

A source pickles as its path, so it can be sent to workers.

Our own format, from every rank of a job or from one process without a group:

    tensors = {**model.weights(), moment_name("exp_avg", name): ..., "anything/else": ...}
    save_sharded(out, tensors, CheckpointInfo(config, step, ...), tokenizer=folder, group=None)
    info = load_sharded(out, tensors)       # in place, at any layout and any vocabulary padding

To write in the background, copy the tensors to the CPU and call ``save_sharded`` in a thread, with a gloo ``group``
that nothing else uses. ``info.state`` is the trainer's own JSON; a checkpoint without it holds weights only.
"""

from workbench.checkpoints.adapting import as_biencoder, retrofit
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.conversion import convert
from workbench.checkpoints.formats import open_checkpoint
from workbench.checkpoints.loading import load_model
from workbench.checkpoints.native import load_sharded, save_sharded
from workbench.checkpoints.source import CheckpointInfo, Source, moment_name

__all__ = [
    "Checkpoint",
    "CheckpointInfo",
    "Source",
    "as_biencoder",
    "convert",
    "load_model",
    "load_sharded",
    "moment_name",
    "open_checkpoint",
    "retrofit",
    "save_sharded",
]
