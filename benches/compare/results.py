"""The raw rounds of a workload."""

from dataclasses import dataclass, field

from .stats import Spread, paired_ratio, spread

Sample = dict[str, float]


@dataclass
class Result:
    # By proxy, a sample for each round.
    rounds: dict[str, list[Sample]] = field(default_factory=dict)
    # The rounds that a proxy is compared with itself by: with one route, one thread, or no changes.
    controls: dict[str, list[Sample]] = field(default_factory=dict)
    # By proxy, the reason.
    left_out: dict[str, str] = field(default_factory=dict)

    def leave_out(self, proxy: str, reason: str) -> None:
        self.rounds.pop(proxy, None)
        self.controls.pop(proxy, None)
        self.left_out[proxy] = reason

    def values(self, proxy: str, measure: str, control: bool = False) -> list[float]:
        samples = (self.controls if control else self.rounds).get(proxy, [])
        return [sample[measure] for sample in samples]

    def typical(self, proxy: str, measure: str, control: bool = False) -> Spread | None:
        return spread(self.values(proxy, measure, control))

    def over(self, proxy: str, other: str, measure: str) -> Spread | None:
        return paired_ratio(self.values(proxy, measure), self.values(other, measure))

    def over_control(self, proxy: str, measure: str) -> Spread | None:
        return paired_ratio(self.values(proxy, measure), self.values(proxy, measure, control=True))

    def failed(self, proxy: str, control: bool = False) -> int:
        return round(sum(self.values(proxy, "failed", control)))
