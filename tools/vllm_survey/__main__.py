"""Writes `checkpoint/_model/vllm.jsonl`: what vLLM's own loading code does with each architecture.

    tools/vllm_survey/environment.sh ~/vllm
    FP8KIT_VLLM_PYTHON=~/vllm/bin/python PYTHONPATH=tools .venv/bin/python -m vllm_survey

No GPU and no weights are needed. An architecture is left out, and so is unverified, if transformers
has no tiny model of it, or if vLLM does not load that model unquantized.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from fp8kit.checkpoint._model.vllm import TABLE

from vllm_survey import samples
from vllm_survey.rehearsal import VARIABLE, Vllm
from vllm_survey.table import common, line_of, rows_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("only", nargs="*", help="survey these again, and keep the other lines")
    parser.add_argument("--samples", type=Path, help="where to keep the tiny models between runs")
    options = parser.parse_args()
    python = os.environ.get(VARIABLE) or sys.exit(f"set {VARIABLE} to the Python that has vLLM")
    kept = TABLE.read_text().splitlines()[1:] if options.only else []
    rows = [row for row in map(json.loads, kept) if row[0] not in options.only]
    with tempfile.TemporaryDirectory() as temporary, Vllm(python) as vllm:
        cache = options.samples or Path(temporary)
        wanted = options.only or samples.among(vllm.architectures)
        rows += rows_of(vllm, wanted, cache, lambda text: print(text, flush=True))
        rows.sort(key=lambda row: row[0])
        lines = map(line_of, [common(vllm, rows), *rows])
        TABLE.write_text("".join(f"{line}\n" for line in lines))
    print(f"{len(rows)} architectures are in {TABLE}")


if __name__ == "__main__":
    main()
