"""What a finished run tells its user."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gorgon.training.distill import Accuracy
from gorgon.training.measure import Speed


@dataclass
class Comparison:
    """New heads against the best of those that they would displace, in tokens a step on the held-out text."""

    new: float
    rival: Path
    old: float

    @property
    def won(self) -> bool:
        return self.new > self.old

    def __str__(self) -> str:
        return (
            f"With one guess at each depth they give {self.new:.2f} tokens a step on that text, "
            f"against {self.old:.2f} for the heads in {self.rival}."
        )


@dataclass
class Report:
    folder: Path
    accuracy: Accuracy
    training: dict[str, Any]
    comparison: Comparison | None = None
    installed: Path | None = None
    why_not_installed: str | None = None
    kept: list[Path] = field(default_factory=list)  # where earlier heads were moved
    speed: Speed | None = None

    def __str__(self) -> str:
        seen_tokens = min(self.training["answer_tokens"], self.training["trained_tokens"])  # Time may end a first pass.
        lines = [
            f"Trained for {self.training['steps']:,} steps on {seen_tokens:,} tokens.",
            f"Accuracy on {self.training['held_out_tokens']:,} held-out tokens "
            f"(the draft vocabulary covers {self.accuracy.coverage:.1%}):",
            "  head   top-1   top-4",
        ]
        for head, (top1, top4) in enumerate(zip(self.accuracy.top1, self.accuracy.top4, strict=True), 1):
            lines.append(f"  {head:4}  {top1:6.1%}  {top4:6.1%}")
        if self.comparison:
            lines.append(str(self.comparison))
        if speed := self.speed:
            lines.append(
                f"Speed-up on {speed.prompts} held-out prompts (q8, greedy, {speed.device}): "
                f"{speed.tokens_per_second / speed.plain_tokens_per_second:.2f}x, from "
                f"{speed.plain_tokens_per_second:.0f} to {speed.tokens_per_second:.0f} tokens/s, "
                f"{speed.tokens_per_step:.2f} tokens/step."
            )
        lines.append(f"Saved in {self.folder}.")
        if self.installed:
            lines.append(f"Copied to {self.installed}, where automatic speculation finds them.")
        if self.why_not_installed:
            lines.append(f"Not installed, since {self.why_not_installed}. To use them anyway, name them with --draft.")
        lines += [f"Earlier heads are kept in {folder}." for folder in self.kept]
        return "\n".join(lines)
