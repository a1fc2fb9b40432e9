"""The settings of a study: built-in protocols, TOML files and their validation."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from al_experiments.acquisition.strategies import STRATEGIES, get_base_strategies
from al_experiments.learners.interface import CustomComponents, Task
from al_experiments.learners.kinds import DEFAULT_LEARNER, LEARNERS
from al_experiments.runtime.validation import (
    Count,
    Flag,
    Seed,
    constrain_choice,
    constrain_integer,
    require_choice,
)

if TYPE_CHECKING:
    from al_experiments.learners.logistic_learner import LogisticSettings
    from al_experiments.learners.network_learner import NetworkSettings

    @dataclass(frozen=True, kw_only=True)
    class LearnerSettings(NetworkSettings, LogisticSettings):
        """The settings of every learner. At run time its bases come from `LEARNERS`."""

else:
    _bases = tuple(dict.fromkeys(kind.settings for kind in LEARNERS.values()))
    LearnerSettings = make_dataclass("LearnerSettings", [], bases=_bases, frozen=True)

Names = Annotated[
    tuple[str, ...], Field(min_length=1, max_length=1000, description="a list of 1 to 1,000 names")
]
SHARED_SETTINGS = ("initial_labels", "rounds", "query_size", "validation_size")
STORED_IF_SET = ("learner", "candidates", "balanced_start")
REPLACED_BY = {
    "model": ("hidden", "dropout_rate"),
    "loss": ("loss", "kl_weight", "kl_annealing_epochs"),
    "optimizer": ("learning_rate",),
}


@dataclass(frozen=True)
class Protocol(LearnerSettings):
    """Every setting of a study and its learner; docs/studies.md explains each.

    The defaults are those of the protocol `paper`.
    """

    strategies: Names = tuple(STRATEGIES)
    seeds: Annotated[int, constrain_integer(1, 10_000)] = 6
    first_seed: Seed = 0
    initial_labels: Count = 10
    rounds: Annotated[int, constrain_integer(0, 100_000)] = 20
    query_size: Count = 64
    validation_size: Annotated[int, constrain_integer(0, 10**7)] = 0
    candidates: Annotated[int, constrain_integer(0, 10**9)] = 0
    balanced_start: Flag = True
    learner: Annotated[str, constrain_choice(LEARNERS)] = DEFAULT_LEARNER

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.candidates < self.query_size:
            raise ValueError(
                f"candidates must be 0, for all, or at least the query_size of {self.query_size}; "
                f"got {self.candidates}"
            )
        self.require_applicable(
            [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        )

    def require_applicable(
        self, names: Collection[str], custom: CustomComponents = CustomComponents()
    ) -> None:
        """Raise if a setting in `names` would be ignored."""
        learner_names = {field.name for field in fields(LearnerSettings)}
        inapplicable = learner_names - self._get_learner_settings().keys()
        if ignored := sorted(inapplicable.intersection(names)):
            raise ValueError(f"{ignored[0]} does not apply to the learner {self.learner}")
        for component in custom.names:
            if ignored := sorted(set(REPLACED_BY[component]).intersection(names)):
                raise ValueError(f"{ignored[0]} does not apply with your own {component}")

    def create_task(
        self, family: str | None, custom: CustomComponents, shape: tuple[int, ...], classes: int
    ) -> Task:
        """Create the task for inputs of `shape`, with only the learner's settings."""
        kind = LEARNERS[self.learner]
        settings = kind.settings(**self._get_learner_settings())
        return Task(
            settings, family or next(iter(kind.families)), custom, shape[0], shape[1:], classes
        )

    def get_stored_settings(self) -> dict[str, Any]:
        """Return the settings that determine a run's outcome, as JSON types."""
        named = {
            k: getattr(self, k) for k in STORED_IF_SET if getattr(self, k) != getattr(Protocol, k)
        }
        shared = {name: getattr(self, name) for name in SHARED_SETTINGS}
        settings = named | shared | self._get_learner_settings()
        return {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}

    def _get_learner_settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(LEARNERS[self.learner].settings)}


PROTOCOLS = {
    # The paper says both "32 queries a round" and "from 10 to 1290 labels", which needs 64.
    "paper": Protocol(),
    "paper-32": Protocol(query_size=32),
    "digits": Protocol(strategies=("evi-bald", "exact-bald", "random"), seeds=8, query_size=10),
    "logistic": Protocol(
        tuple(get_base_strategies("logistic")),
        seeds=20,
        initial_labels=2,
        rounds=98,
        query_size=1,
        learner="logistic",
    ),
}


def load_protocol(protocol: str | Path | Protocol = "paper", **overrides: Any) -> Protocol:
    """Load a built-in protocol or a TOML file, and apply overrides.

    Parameters
    ----------
    protocol
        A name in `PROTOCOLS`, a TOML file or a `Protocol`. Settings that a file omits are those of
        `paper`, or of `logistic` if that is its `learner`.
    **overrides
        Settings by name, as in docs/studies.md.

    Returns
    -------
    Protocol
        The validated settings.

    Examples
    --------
    >>> load_protocol("paper-32", seeds=2).query_size
    32
    """
    if not (isinstance(protocol, Protocol) or protocol in PROTOCOLS):
        protocol, overrides = "paper", _read_toml(Path(str(protocol))) | overrides
    for name in overrides:
        require_choice("setting", name, [field.name for field in fields(Protocol)])
    if protocol == "paper" and (learner := overrides.get("learner")) in list(LEARNERS):
        protocol = PROTOCOLS.get(learner) or Protocol(
            tuple(get_base_strategies(learner)), learner=learner
        )
    base = protocol if isinstance(protocol, Protocol) else PROTOCOLS[str(protocol)]
    loaded = replace(base, **overrides)
    loaded.require_applicable(overrides)
    return loaded


def read_explicit_settings(protocol: str | Path | Protocol | None) -> dict[str, object]:
    """Return the settings in a TOML file, or none for any other protocol."""
    if protocol is None or isinstance(protocol, Protocol) or protocol in PROTOCOLS:
        return {}
    return _read_toml(Path(protocol))


def _read_toml(path: Path) -> dict[str, object]:
    if not path.is_file():
        raise ValueError(
            f"unknown protocol '{path}'; choose from {', '.join(PROTOCOLS)}, or name a TOML file"
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from error
