"""Converting a checkpoint from any format and layout to any other."""

import itertools
import shutil
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from workbench import store
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.comparison import Verification, verify_conversion
from workbench.checkpoints.files import tokenizer_files
from workbench.checkpoints.formats import FORMATS, format_of, open_checkpoint
from workbench.checkpoints.loading import parse_dtype, with_vocabulary
from workbench.checkpoints.native import KIND, VERSION
from workbench.checkpoints.source import Source, listed
from workbench.checkpoints.writer import Target, Writer
from workbench.errors import Conflict, InvalidValue, WorkbenchError, check_bool, check_choice, check_int
from workbench.launch import progress, resolve_device


def convert(
    source: store.StrPath | Source,
    out: store.StrPath,
    format: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    *,
    true_vocab_size: int | None = None,
    vocab_file: store.StrPath | None = None,
    dtype: torch.dtype | str | None = None,
    core: bool = False,
    optimizer: bool = True,
    checking: bool = True,
    verify: bool = False,
    device: str = "cpu",
    overwrite: bool = False,
) -> Checkpoint:
    """Write a checkpoint in another format or for another parallel layout, and return the result.

    The same call resumes a conversion that was interrupted, and does not repeat one that has finished.

    Args:
        source: A checkpoint of any format, a run (for its last checkpoint) or a hub name. It is never changed.
        out: The folder to write.
        format: "megatron-core" for today's Megatron, "megatron" for its older form with a file for each rank,
            "huggingface" or "workbench". With None, a Megatron source keeps its form. Any other gets "megatron-core"
            if it is a GPT, and "megatron" if not.
        tp: The tensor-parallel size of the result. None keeps the source's.
        pp: The pipeline-parallel size of the result. None keeps the source's.
        true_vocab_size: The number of tokens without padding, which a Megatron checkpoint does not record. It is
            needed to pad the vocabulary for the new layout.
        vocab_file: A vocab.json, vocab.txt or tokenizer.json to count ``true_vocab_size`` from.
        dtype: The type of the weights. None keeps the source's.
        core: Whether ``format="megatron"`` writes Megatron Core's tensor names. A model that needs them gets them.
        optimizer: Whether to keep the optimizer state. That is possible only from "workbench" to "workbench".
        checking: With False, unexpected tensors, missing tensors and unequal replicas give a warning, not an error.
        verify: Whether to compare the result's tensors and logits with the source's, before anything is replaced.
        device: Where ``verify`` computes the logits: "auto", "cpu", or a kind such as "cuda".
        overwrite: Whether to replace an earlier conversion in ``out`` that had other settings.
    """
    root, core = store.as_path("out", out), check_bool("core", core)
    checking, verify = check_bool("checking", checking), check_bool("verify", verify)
    device = resolve_device(device)
    vocabulary = None if vocab_file is None else store.as_path("vocab_file", vocab_file)
    opened = open_checkpoint(source)
    _check_destination(opened, root)
    if not check_bool("optimizer", optimizer):
        opened = opened.without_optimizer()
    if format is None:
        format, core = _default_format(opened, core)
    writer_class = FORMATS[check_choice("format", format, FORMATS)].writer
    layout = opened.info.layout if writer_class.has_layout else {}
    target = Target(
        check_int("tp", layout.get("tp", 1) if tp is None else tp),
        check_int("pp", layout.get("pp", 1) if pp is None else pp),
        None if dtype is None else parse_dtype(dtype),
        core,
    )
    if target.core and not format.startswith("megatron"):
        raise InvalidValue(f"core=True chooses Megatron Core's names, so it needs format='megatron', not {format!r}.")
    config = with_vocabulary(opened, true_vocab_size, vocabulary)
    writer = writer_class(opened, config, target)
    for note in (*_check_source(opened, checking), *_notes(opened, writer, format)):
        warnings.warn(note, stacklevel=2)

    tokenizer = _tokenizer_files(opened, vocabulary if writer.needs_tokenizer else None)
    parameters = {"format": format, **vars(target), "dtype": str(target.dtype), "vocab_size": config.vocab_size}
    parameters["optimizer"] = opened.has_optimizer and writer.keeps_optimizer
    inputs = {"the source": opened.fingerprint()}
    inputs |= {name: store.fingerprint_file(file) for name, file in tokenizer.items()}
    plan = store.Plan(KIND, VERSION, parameters, inputs, opened.cite("source"))
    with store.build(root, plan, overwrite=overwrite) as job:
        verification = _write(job, writer, tokenizer, verify, device) if job.needed else None
    result = Checkpoint(root)
    if verify:  # A conversion that had already finished is verified in place.
        result.verification = verification or verify_conversion(writer, result.source, device)
    return result


def _default_format(source: Source, core: bool) -> tuple[str, bool]:
    """Return the format to write, and whether files for each rank get Megatron Core's tensor names."""
    if source.format == "megatron":
        return "megatron", core or source.megatron_names != "nested"
    return "megatron-core" if source.config.kind == "gpt" and not core else "megatron", core


def _any_inside(paths: set[Path], places: set[Path]) -> bool:
    return any(places.intersection((path, *path.parents)) for path in paths)


def _check_destination(source: Source, out: Path) -> None:
    written: list[str] = []  # The files of an earlier conversion.
    with suppress(WorkbenchError):
        written += store.read_manifest(out / store.MANIFEST).files
    # Either side can reach the other through a link, to a folder or to a single file.
    reads = {path.resolve() for path in (source.path, *source.files)}
    writes = {out, *((out / name).resolve() for name in written)}
    if _any_inside(reads, writes) or _any_inside(writes, reads):
        raise InvalidValue(f"{out} is, holds, lies in or links to the source, {source.path}; choose a separate folder.")
    if format_of(out) and not store.is_result(out):
        raise Conflict(f"{out} holds a checkpoint that the workbench did not write; choose another folder.")
    for format in FORMATS.values():  # A conversion can be made again, but training cannot.
        format.protect(out)


def _check_source(source: Source, checking: bool) -> list[str]:
    """Refuse a source from which the result would lose or invent tensors. Without ``checking``, return warnings."""
    if checking:
        source.check()
        if source.missing:
            raise InvalidValue(
                f"{source.path} lacks {listed(source.missing)}, and in the result their random values would pass for "
                "trained ones. To write them all the same, pass checking=False (--no-checking)."
            )
    if source.unexpected and not source.faults:
        return [f"{listed(source.unexpected)}: a head for another task, which is left out."]
    return source.faults


def _notes(source: Source, writer: Writer, format: str) -> list[str]:
    notes = [*writer.notes]
    if writer.config.vocab_size is None:
        notes.append(
            f"The true vocabulary size is not known, so all {source.config.vocab_rows:,} rows of the word table are "
            "kept, padding included. Pass true_vocab_size or vocab_file to pad it for the target."
        )
    if source.has_optimizer and not (writer.keeps_optimizer and source.format == format):
        notes.append(
            "The result holds weights and counters only: the optimizer state is left behind, so it cannot resume."
        )
    if writer.source.fresh:
        notes.append(f"{listed(writer.source.fresh)}: not in the source, so written untrained.")
    return notes


def _tokenizer_files(source: Source, vocabulary: Path | None) -> dict[str, Path]:
    """Map the name of each tokenizer file in the result to the file that is copied there."""
    own = {file.name: file for file in tokenizer_files(source.tokenizer or source.root)}
    if source.tokenizer is not None or vocabulary is None:
        found = {}
    elif vocabulary.name == "tokenizer.json":
        found = {name: vocabulary.with_name(name) for name in ("tokenizer.json", "tokenizer_config.json")}
    elif vocabulary.suffix == ".json":  # GPT-2's pair is also known as gpt2-vocab.json and gpt2-merges.txt.
        merges = vocabulary.with_name(vocabulary.name.replace("vocab.json", "merges.txt"))
        found = {"vocab.json": vocabulary, "merges.txt": merges} if merges != vocabulary and merges.exists() else {}
    else:  # Given only a vocab.txt, transformers lowercases the text, which is wrong for a cased model.
        found = {} if source.info.megatron.get("tokenizer_type") == "BertWordPieceCase" else {"vocab.txt": vocabulary}
    return own | {name: file for name, file in found.items() if file.is_file()}


def _write(
    job: store.Build, writer: Writer, tokenizer: dict[str, Path], verify: bool, device: str
) -> Verification | None:
    """Write the missing shards and the other files, check the staged result, and only then publish it."""
    ranks = itertools.product(range(writer.target.pp), range(writer.target.tp))
    steps = {f"shard-{number}": place for number, place in enumerate(ranks)}
    missing = [step for step in steps if not job.is_done(step)]
    store.require_space(job.root, writer.size() * len(missing) // len(steps), "The converted checkpoint")

    def write_shard(stage: int, rank: int, folder: Path) -> None:
        writer.write_shard(stage, rank, folder / "weights")

    with progress(len(steps), "Converting", "shard", len(steps) - len(missing)) as bar:
        for step in missing:
            job.step(step, partial(write_shard, *steps[step]))
            bar.update()
    writer.reset_buffers()  # Verification needs the memory.
    for step, (stage, rank) in steps.items():
        file = job.path / writer.shard_name(stage, rank)
        file.parent.mkdir(parents=True, exist_ok=True)
        (job.step_path(step) / "weights").replace(file)
    for name, file in tokenizer.items():
        shutil.copyfile(file, job.path / name)
    writer.source.history.write(job.path)
    staged = writer.finish(job.path)  # A result that does not open is never published.
    verification = verify_conversion(writer, staged, device) if verify else None
    job.finish(lambda: writer.summary)
    return verification
