"""The public surface as text. After a deliberate addition, refresh docs/api.txt with

python -m tests.public_api
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import nbformat

from workbench.cli import COMMANDS, parameters

ROOT = Path(__file__).parents[1]
FILE = ROOT / "docs" / "api.txt"
HEADER = """\
The public surface. Later releases add to it, and remove or change nothing. What is not listed here is internal.
Written by `python -m tests.public_api`, and compared with the code by `make test`."""

PACKAGES = ("workbench", "workbench.notebook", "workbench.train")
# What public calls return, and nobody constructs.
RETURNED = """
    checkpoints.checkpoint.SavedLayout checkpoints.comparison.Verification models.Output
    retrieval.recall.IndexComparison
    retrieval.evaluation.RetrieverComparison retrieval.indexes.buckets.Setting
    inference.generation.Generation views.batch_stepper.BatchStepper views.bucket_explorer.BucketExplorer
    views.corpus_browser.CorpusBrowser views.dashboard.Dashboard views.explain_browser.ExplainBrowser
    analysis.leaks.Leak matching.contexts.Contexts matching.hits.Hit matching.tracing.Trace views.trace.TraceBrowser
    scoring.generation.Continuation scoring.model.CausalModel views.token_view.TokenView
    views.neighbor_browser.NeighborBrowser views.side_by_side.SideBySide views.statistics.Statistics
"""
MODEL_CALLS = "LanguageModel.forward Retro.forward BiEncoder.embed_query BiEncoder.embed_context"
# Members without an underscore that serve the other packages, not users. A class's own name stands for its constructor.
INTERNAL = {
    "Answers": "Answers",
    "Cache": "extend held length",
    "CausalModel": "check_stride cited fingerprint forget label lead name network recording_keys rows_of run start_of"
    " starts windows with_lead",
    "Checkpoint": "source",
    "Corpus": "Corpus cited groups kept require_tokenizer spans split_record storage stored_id without",
    "Dashboard": "follow",
    "Datastore": "Datastore check_model documents passage",
    "Embeddings": "aligned check_unchanged folder record space stored_ids",
    "Engine": "Engine begin",
    "Evaluation": "Evaluation",
    "Generation": "database prompt_length",
    "Hit": "around context",
    "ICTBlocks": "cloze decode ids like settings sample tokens",
    "IndexBuilder": "stored",
    "Layout": "place",
    "Leak": "shared_tokens",
    "LSHIndex": "LSHIndex aligned as_search check_embedder check_source stored_vectors width",
    **dict.fromkeys(
        ("CrossAttention", "InContext", "InfiniGram", "KNNLM", "Method"),
        "check predict readable replace tokenizer trial_losses tuned_on",
    ),
    "ModelConfig": "attention_dropout_rate causal cross_layers ffn_width padded",
    "Objective": "scored_share split_records",
    "RetroInspector": "searcher",
    "Questions": "are_right check_answerable is_itself",
    "Retriever": "at_most",
    "Run": "folder watch",
    "Scores": "Scores control",
    "SuffixIndex": "SuffixIndex check_ids hit_at longest_suffix require_tokenizer shards speller",
    "Task": "Task",
    "Tokenizer": "Tokenizer decode_rows serialized settings",
    "Trace": "datasets sources tokenizer",
    "Trainer": "starting_checkpoint",
}
# Their members are those of Objective.
OBJECTIVES = ("CausalLM", "InverseCloze", "MaskedLM", "RetroLM")
PROTOCOLS = ("__await__", "__fspath__", "__getitem__", "__iter__", "__len__")


def signature(function):
    """Without annotations, whose spelling is no promise."""
    whole = inspect.signature(function)
    kept = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(kept))


def members(cls):
    """Name -> signature, or "" for an attribute. What other libraries' base classes bring is left out."""
    found = {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("workbench")):
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                found[node.attr] = ""
        for name in (*vars(base), *inspect.get_annotations(base)):
            found[name] = signature(getattr(cls, name)) if is_method(cls, name) else ""
    return {name: found[name] for name in sorted(found) if not name.startswith("_") or name in PROTOCOLS}


def is_method(cls, name):
    value = getattr(cls, name, None)
    return inspect.isfunction(value) or inspect.ismethod(value)


def describe(name, value, constructed=True):
    if not inspect.isclass(value):
        return [name + signature(value)]
    hidden = set(INTERNAL.get(value.__name__, "").split())
    if unknown := hidden - {value.__name__, *members(value)}:
        raise AssertionError(f"{name} no longer has {unknown}; take it out of INTERNAL.")
    constructed = constructed and value.__name__ not in hidden and not issubclass(value, Exception)
    if constructed and dataclasses.is_dataclass(value):
        hidden |= {field.name for field in dataclasses.fields(value)}
    own = {} if value.__name__ in OBJECTIVES else members(value)
    lines = [f"    .{member}{arguments}" for member, arguments in own.items() if member not in hidden]
    return [f"class {name}{signature(value.__init__) if constructed else ''}", *lines]


def notebooks():
    return sorted((ROOT / "notebooks").glob("*.ipynb"))


def used_names():
    """What the notebooks and the manual take from inside the package: people copy both."""
    sources = [
        "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code") for path in notebooks()
    ]
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        sources.append("\n".join(re.findall(r"(?ms)^```python.*?\n(.*?)^```", page.read_text(encoding="utf-8"))))
    for source in sources:
        nodes = list(ast.walk(ast.parse(source)))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("workbench."):
                for name in (alias.name for alias in node.names):
                    if not inspect.ismodule(pkgutil.resolve_name(f"{node.module}.{name}")):
                        yield f"{node.module}.{name}"
                        continue
                    uses = (use for use in nodes if isinstance(use, ast.Attribute) and ast.unparse(use.value) == name)
                    yield from (f"{node.module}.{name}.{use.attr}" for use in uses)


def library():
    listed = [f"{name}.{member}" for name in PACKAGES for member in sorted(importlib.import_module(name).__all__)]
    calls = [f"workbench.models.{name}" for name in MODEL_CALLS.split()]
    seen = {}
    for name in (*listed, *calls, *sorted(set(used_names()) - set(listed))):
        value = pkgutil.resolve_name(name)
        yield from [f"{name} = {seen[value]}"] if value in seen else describe(name, value)
        seen.setdefault(value, name)


def results():
    for name in sorted(RETURNED.split(), key=lambda name: name.rpartition(".")[2]):
        value = pkgutil.resolve_name(f"workbench.{name}")
        yield from describe(value.__name__, value, constructed=False)


def commands():
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"workbench.cli.{name}").add_arguments(parser)
        yield f"workbench {name}"
        for action in parser._actions:
            words = [", ".join(action.option_strings)] if action.option_strings else []
            value = f"{{{','.join(action.choices)}}}" if action.choices else action.metavar or "VALUE"
            words += [] if action.nargs == 0 else [value] if isinstance(value, str) else value
            yield "    " + " ".join(words + ["(required)"] * action.required)


def notebook_parameters():
    for path in notebooks():
        yield path.name
        yield from (f"    {each.name} = {each.default!r}" for each in parameters.declared(path).values())


def surface():
    parts = {"Python": library, "Results": results, "Commands": commands, "Notebooks": notebook_parameters}
    lines = [HEADER]
    for title, part in parts.items():
        lines += ["", f"# {title}", ""]
        for line in part():
            lines += textwrap.wrap(line, 120, subsequent_indent=" " * 8, break_on_hyphens=False)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(surface(), encoding="utf-8")
