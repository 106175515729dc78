"""--sample: the model's greedy answers to a few prompts, as it trains.

With streamed weights a new token costs one sweep of them, whatever the rows hold. So each takes a
whole forward pass, and there is no cache.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Sequence

import jax
import numpy as np
from tqdm import tqdm

from jaxoffload._errors import InputError
from jaxoffload.finetune.data.dataset import printable
from jaxoffload.finetune.preparing import Prepared
from jaxoffload.finetune.running.output import Output, Record, replace_text
from jaxoffload.finetune.sizing.job import Job
from jaxoffload.fit.layouts import Layout
from jaxoffload.llm.hub.source import TOKENIZER
from jaxoffload.llm.hub.tokenizer import Tokenizer

SAMPLES = "samples.jsonl"


def require_own_file(output: Output) -> None:
    if (path := output.folder / SAMPLES).exists() and not output.run.get("has_samples"):
        raise InputError(f"--sample would overwrite {path}; move it away")


class Sampler:
    """Keeps the answers up to `step`. Those after it will be made again."""

    def __init__(
        self, job: Job, layout: Layout, prepared: Prepared, output: Output, step: int
    ) -> None:
        self._job, self._prepared, self._path = job, prepared, output.folder / SAMPLES
        self._tokens = layout.rows * job.length * job.objective.sides  # That are known to fit.
        self._records: list[Record] = []
        if prepared.prompts:
            output.write_run(has_samples=True)
        if output.run.get("has_samples") and self._path.is_file():
            self._records = [x for x in _read(self._path.read_bytes()) if x["step"] <= step]
            self._write()

    def lacks(self, step: int) -> bool:
        return bool(self._prepared.prompts) and all(x["step"] != step for x in self._records)

    def answer(self, step: int, evaluate: Callable, until: Sequence[int]) -> list[Record]:
        """Unless this step has its answers. It gives up at a signal, and a failure stops no run."""
        if not self.lacks(step):
            return []
        try:
            answers = self._generate(evaluate, until)
            if until:
                return []
            tokenizer = Tokenizer(json.loads(self._prepared.tokenizer.written[TOKENIZER]))
            pairs = zip(self._job.settings.sample, map(tokenizer.decode, answers), strict=True)
            records = [{"step": step, "prompt": x, "completion": y} for x, y in pairs]
            self._records += records
            self._write()
        except Exception as error:
            print(f"Warning: no samples at step {step:,}: {error}", file=sys.stderr)
            return []
        for record in records:
            texts = (json.dumps(record[x], ensure_ascii=False) for x in ("prompt", "completion"))
            tqdm.write(printable(f"  {' -> '.join(texts)}"))
        return records

    def _generate(self, evaluate: Callable, until: Sequence[int]) -> list[list[int]]:
        prompts, devices = self._prepared.prompts, jax.local_device_count()
        length = max(map(len, prompts)) + self._job.settings.sample_tokens
        length = min(length, self._job.model.config.context)
        each = min(-(-len(prompts) // devices), max(self._tokens // length // devices, 1))
        size, answers = each * devices, []
        for first in range(0, len(prompts), size):
            answers += self._complete(
                prompts[first : first + size], (size, length), evaluate, until
            )
        return answers

    def _complete(
        self,
        prompts: list[np.ndarray],
        shape: tuple[int, int],
        evaluate: Callable,
        until: Sequence[int],
    ) -> list[list[int]]:
        """Each answer without the token that ends it."""
        tokens, lengths = np.zeros(shape, np.int32), np.ones(shape[0], np.int32)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        unfinished = [*range(len(prompts))]
        for _ in range(self._job.settings.sample_tokens):
            if until or not unfinished:
                break
            chosen = np.asarray(evaluate(self._job.model.next_tokens, tokens, lengths))
            unfinished = [row for row in unfinished if chosen[row] not in self._prepared.stops]
            for row in unfinished:
                tokens[row, lengths[row]] = chosen[row]
                lengths[row] += 1
            unfinished = [row for row in unfinished if lengths[row] < shape[1]]
        return [tokens[row, len(x) : lengths[row]].tolist() for row, x in enumerate(prompts)]

    def _write(self) -> None:
        replace_text(self._path, "".join(json.dumps(record) + "\n" for record in self._records))


def _read(log: bytes) -> list[Record]:
    """Without any damaged line."""
    records = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((record := json.loads(line))["step"], int):
                records.append(record)
    return records
