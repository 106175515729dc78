"""The model card of an export. People publish it, so it names nothing on this machine."""

import textwrap
from pathlib import PurePath

import yaml

from jaxoffload.finetune.running.display import RESULTS
from jaxoffload.finetune.running.output import CONTENTS, Record


def describe(run: Record, records: list[Record], step: int) -> str:
    """`run` is finetune.json. Whatever a user wrote stands in a block of code, or as YAML."""
    recipe = run.get("recipe", {})
    library, trained = "transformers", "all its weights"
    if recipe.get("--lora-rank"):
        library, trained = "peft", "this adapter"
    elif recipe.get("--freeze"):
        trained = "some of its weights"
    header: Record = {"library_name": library, "pipeline_tag": "text-generation"}
    header["tags"] = ["jaxoffload", recipe.get("--objective", "sft")]
    model = recipe.get("--model", CONTENTS)
    if not (model.startswith(CONTENTS) or PurePath(model).is_absolute()):
        header["base_model"] = model
    rows = []
    for key in RESULTS:
        if known := [x for x in records if x.get(key) is not None]:
            rows.append(f"| `{key}` | {known[-1][key]:.4f} | {known[-1]['step']:,} |\n")
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# A fine-tuned model\n\n"
        f"jaxoffload trained {trained}. This is the model of step {step:,}."
        "\n\n## Results\n\nA metric whose name starts with `val_` is of the held-out data.\n\n"
        f"| Metric | Last value | At step |\n|---|---|---|\n{''.join(rows)}\n"
        f"## Recipe\n\n{textwrap.indent(run.get('settings', ''), '    ')}"
    )
