"""Reshard a checkpoint, or convert it between Megatron's format, Hugging Face's and the workbench's."""

import argparse
import re
import sys
import warnings

from workbench.errors import InvalidValue, WorkbenchError

# The values of --saver: Megatron's names for its saver plugins, and the names of our formats.
_SAVERS = ("legacy", "mcore", "core", "hf", "megatron", "megatron-core", "huggingface", "workbench")
_FORMAT_OF_SAVER = {"legacy": "megatron", "mcore": "megatron", "core": "megatron", "hf": "huggingface"}
_MODEL_TYPES = {"GPT": ("gpt", "retro"), "BERT": ("bert", "biencoder")}
# Keywords that the library's messages name, and the flags that stand for them here.
_FLAGS = {
    "overwrite=True": "--overwrite",
    "core=True": "--core",
    "checking=False (--no-checking)": "--no-checking",
    "format='megatron'": "--format megatron",
    "format='workbench'": "--format workbench",
    "true_vocab_size": "--true-vocab-size",
    "vocab_file": "--vocab-file",
}


def _with_flags(message: object) -> str:
    """Replace the Python keywords in a message by this command's flags, except where they are part of a path."""
    keywords = rf"(?<!\S)({'|'.join(map(re.escape, _FLAGS))})(?![\w/])"
    return re.sub(keywords, lambda found: _FLAGS[found[1]], str(message))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--load-dir", required=True, metavar="SOURCE", help="a checkpoint of any format, a run, or a hub name")
    add("--save-dir", required=True, metavar="OUT", help="the folder to write")
    add("--format", metavar="FORMAT", help="megatron-core, megatron, huggingface or workbench (default: as wb.convert)")
    add("--target-tensor-parallel-size", "--tp", dest="tp", type=int, help="default: the source's")
    add("--target-pipeline-parallel-size", "--pp", dest="pp", type=int, help="default: the source's")
    add("--true-vocab-size", type=int, metavar="N", help="the number of tokens, without the padding rows")
    add(
        "--vocab-file", metavar="FILE", help="a vocab.json, vocab.txt or tokenizer.json, from which to count the tokens"
    )
    add("--dtype", help="float32, float16 or bfloat16 (default: the source's)")
    add("--core", action="store_true", help="write a file for each rank, with Megatron Core's tensor names")
    add("--no-optimizer", action="store_true", help="leave the optimizer's state out")
    add("--model-type", type=str.upper, choices=_MODEL_TYPES, help="refuse a source of the other type")
    add("--no-checking", action="store_true", help="only warn of unexpected or missing tensors and unequal replicas")
    add("--verify", action="store_true", help="compare the result with the source, by tensor and by logits")
    add("--overwrite", action="store_true", help="replace an earlier conversion in OUT")
    add = parser.add_argument_group("for scripts written for Megatron's checkpoint_util.py").add_argument
    add("--saver", choices=_SAVERS, help="another way to give --format and --core")
    add("--loader", help="not needed: the format is detected")
    add("--megatron-path", help="not needed: Megatron is not imported")
    add("--max-queue-size", help="not needed: one target shard is in memory at a time")


def main(args: argparse.Namespace) -> int:
    try:
        _convert(args)
    except WorkbenchError as error:
        raise type(error)(_with_flags(error)) from error
    return 0


def _convert(args: argparse.Namespace) -> None:
    from workbench.checkpoints import convert, open_checkpoint

    implied = _FORMAT_OF_SAVER.get(args.saver, args.saver)
    if args.format and implied and args.format != implied:
        raise InvalidValue(f"--format {args.format} and --saver {args.saver} disagree; give only one.")
    source = open_checkpoint(args.load_dir)
    if args.model_type and source.config.kind not in _MODEL_TYPES[args.model_type]:
        raise InvalidValue(
            f"--model-type is {args.model_type}, but {source.path} holds a {source.config.kind!r} model; "
            "correct the flag, or leave it out."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {_with_flags(message)}", file=sys.stderr)
        result = convert(
            source,
            args.save_dir,
            args.format or implied,
            args.tp,
            args.pp,
            true_vocab_size=args.true_vocab_size,
            vocab_file=args.vocab_file,
            dtype=args.dtype,
            core=args.core or args.saver in ("core", "mcore"),
            optimizer=not args.no_optimizer,
            checking=not args.no_checking,
            verify=args.verify,
            overwrite=args.overwrite,
        )
    print(f"{result.path}: {result}")
    if not result.resumable:
        print("It carries weights and counters only, and no optimizer state.")
    if result.verification is not None:
        print(result.verification)
