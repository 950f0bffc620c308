"""What the process that `bench` starts hands back."""

from dataclasses import dataclass, field


@dataclass
class Measurement:
    """What one run of a script measured."""

    steps: list[float] = field(default_factory=list)
    """Seconds of each training step."""
    exporting_steps: list[int] = field(default_factory=list)
    other_seconds: float = 0.0
    """Creating the Trainer, and validation steps: the other places where ORT has a start-up cost."""
    ort_calls: int = 0
    report: str = ""

    def add_step(self, seconds: float, has_exported: bool) -> None:
        if has_exported:
            self.exporting_steps.append(len(self.steps))
        self.steps.append(seconds)
