"""What a command that writes a checkpoint prints at its end."""

import re
from collections import Counter

from fp8kit._spec.messages import and_more
from fp8kit.checkpoint import Summary
from fp8kit.checkpoint._results import describe
from fp8kit.cli.text import plain, size, with_flags

_FILES_NAMED = 12


def print_summary(summary: Summary, verb: str, dry_run: bool) -> None:
    """Print the sizes, the layers skipped, the worst error and any warnings."""
    before, after = summary.source_bytes, summary.output_bytes
    dialect = "" if summary.dialect == "none" else f" ({summary.dialect})"
    schemes = Counter(summary.schemes.values()).most_common()
    mix = f" ({', '.join(f'{n} {kind}' for kind, n in schemes)})" if len(schemes) > 1 else ""
    lines = [
        f"{'Would write' if dry_run else 'Wrote'} {summary.out}{dialect}",
        f"{verb}: {len(summary.changed)} weights{mix}",
        f"Size: {size(before)} -> {size(after)} ({after / before:.0%})",
    ]
    if summary.resumed:
        lines.append(f"Resumed: {summary.resumed} of the shards were already finished")
    if summary.removed:
        lines.append(f"{'Would remove' if dry_run else 'Removed'} or replace{'d' * (not dry_run)}:")
        lines += [f"  {name}" for name in summary.removed]
    kinds = {name: (re.sub(r"\b\d+\b", "*", name), why) for name, why in summary.skipped.items()}
    counts = Counter(kinds.values())
    if counts:
        lines.append(f"Skipped: {len(kinds)}")
    for kind, name in {kind: name for name, kind in kinds.items()}.items():
        label = name if counts[kind] == 1 else f"{kind[0]} x{counts[kind]}"
        lines.append(f"  {label} ({kind[1]})")
    if summary.errors:
        worst = max(summary.errors, key=summary.errors.__getitem__)
        lines.append(f"Worst error: {summary.errors[worst]:.2%} (relative RMS) in {worst}")
    if shares := summary.survived:
        least = min(shares, key=shares.__getitem__)
        lines.append(
            f"Adapter: {sum(shares.values()) / len(shares):.0%} survived, on average over "
            f"{len(shares)} weights; the least is {shares[least]:.0%}, in {least}"
        )
    others = [finding for finding in summary.warnings if finding.code != "left-out"]
    lines += [f"Warning: {with_flags(line)}" for line in describe(others)]
    if left_out := [finding for finding in summary.warnings if finding.code == "left-out"]:
        names = and_more([left_out[0].tensor, *left_out[0].others], _FILES_NAMED)
        lines.append(f"Not copied: {names}. {with_flags(left_out[0].remedy)}.")
    print("\n".join(map(plain, lines)))
