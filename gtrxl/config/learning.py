"""The settings of learning: the algorithms, the optimiser and auxiliary losses."""

from typing import Annotated, Any, NamedTuple

from pydantic import Field

from gtrxl.config.section import (
    Kwargs,
    Positive,
    ScheduledPositive,
    ScheduledWeight,
    Section,
    Share,
    Size,
    Until,
    Weight,
    part,
)

# The keys of `ppo` that the trainer reads, whatever the algorithm.
TRAINER_KEYS = (
    *("learning_rate", "anneal_lr", "update_epochs", "num_minibatches"),
    *("gamma", "max_grad_norm", "normalize_reward"),
)


class Schedule(NamedTuple):
    """A line from `start` to `end`, which it reaches after the share `until` of the run."""

    start: Any
    end: Any
    until: Any = 1.0

    @classmethod
    def of(cls, setting: Any) -> "Schedule":
        """From one number, or from its fields as a list."""
        return cls(*setting) if isinstance(setting, tuple | list) else cls(setting, setting)


class PPOConfig(Section):
    learning_rate: Weight = 2e-3
    """The optimiser's step size."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to zero over total_timesteps."""
    update_epochs: Size = 2
    """Passes over each rollout."""
    num_minibatches: Size = 8
    """Gradient steps in each pass; at most one for each sequence."""
    gamma: Share = 0.99
    """Discount."""
    gae_lambda: Share = 0.95
    """GAE's lambda."""
    adaptive_gae: bool = True
    """Lean to one-step advantages, as far as they follow the step's own reward."""
    clip_coef: ScheduledPositive = 0.3
    """How far the probability ratio may move from 1, or [start, end]."""
    clip_vloss: bool = False
    """Clip the value's change by clip_coef too."""
    ent_coef: ScheduledWeight = (0.04, 0.0)
    """Weight of the entropy bonus, or [start, end]."""
    barrier_coef: ScheduledWeight = 0.003
    """Weight of a log barrier on every action, gone after 3/4 of the run; or [start, end]."""
    vf_coef: ScheduledWeight = 0.5
    """Weight of the value loss, or [start, end]."""
    norm_adv: bool = True
    """Standardise advantages over the whole rollout."""
    max_grad_norm: Positive | None = 0.5
    """Clip gradients to this global norm."""
    normalize_reward: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    kl_limit: Positive | None = 1.0
    """Steeply penalise each step whose KL from the acting policy exceeds this."""
    target_kl: Positive | None = None
    """Stop the epochs once one's mean approximate KL exceeds this."""
    kl_coef: Weight = 0.0
    """Where the adaptive KL penalty starts; 0 turns it off."""
    kl_coef_target: Positive = 0.003
    """The KL that the penalty adapts towards."""

    def schedules(self) -> dict[str, Schedule]:
        """The settings that may change through a run."""
        keys = ("clip_coef", "ent_coef", "vf_coef", "barrier_coef")
        found = {key: Schedule.of(getattr(self, key)) for key in keys}
        if not isinstance(self.barrier_coef, tuple):
            found["barrier_coef"] = Schedule(self.barrier_coef, 0.0, 0.75)
        last_rate = 0.0 if self.anneal_lr else self.learning_rate
        return found | {"learning_rate": Schedule(self.learning_rate, last_rate)}


class VMPOConfig(Section):
    eps_eta: Positive = 0.1
    """How far the weights of the better half of a minibatch may be from even, as a KL."""
    eps_alpha: Positive = 0.005
    """The KL from the acting policy that discrete choices may move."""
    eps_alpha_mean: Positive = 0.005
    """The same for a Gaussian's mean."""
    eps_alpha_std: Positive = 5e-05
    """The same for a Gaussian's deviation."""
    eta_init: Positive = 1.0
    """Where the temperature starts."""
    alpha_init: Positive = 1.0
    """Where each KL's multiplier starts."""
    multiplier_rate: Weight = 0.01
    """Adam's step size for the logarithms of the temperature and the multipliers."""


class PQNConfig(Section):
    q_lambda: Share = 0.65
    """The lambda of Q(lambda): 0 is one-step Q-learning."""
    epsilon: Share | tuple[Share, Share] = (1.0, 0.05)
    """The chance of a random action in training, or [start, end]."""
    epsilon_until: Until = 0.3
    """The share of the run after which epsilon is at its end."""

    def schedules(self) -> dict[str, Schedule]:
        return {"epsilon": Schedule.of(self.epsilon)._replace(until=self.epsilon_until)}


class ImitationConfig(Section):
    dataset: str | None = None
    """The id of the Minari dataset to imitate."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of its episodes that are not learned from, up to 256 of them."""


# The keys that an algorithm may have as fields, and that nothing else reads.
ALGORITHM_KEYS = (
    *(f"ppo.{key}" for key in PPOConfig.model_fields if key not in TRAINER_KEYS),
    *(f"vmpo.{key}" for key in VMPOConfig.model_fields),
    *(f"pqn.{key}" for key in PQNConfig.model_fields),
)


class OptimizerConfig(Section):
    kind: Annotated[str, part("optimizer.kind")] = "muon"
    """A function from the learning rate to an optax optimiser."""
    kwargs: Kwargs = Field(default={})
    """Its other arguments."""


class AuxConfig(Section):
    weight: ScheduledWeight = 1.0
    """Weight of an auxiliary loss, or [start, end]."""
    bonus: ScheduledWeight = 0.0
    """Add this times the loss, standardised, to the rewards that are learned from."""
    kind: Annotated[str, part("aux.NAME.kind")] | None = None
    """Which loss; by default NAME."""
    kwargs: Kwargs = Field(default={})
    """Its arguments."""
