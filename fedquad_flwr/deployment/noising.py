"""A real site under an epsilon: it checks its budget, and adds its share of the noise."""

import math
from collections.abc import Callable

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from safetensors.torch import load, save

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.deployment.node_config import Refusal, SiteSettings
from fedquad_flwr.privacy.accounting import Mechanism, Spending, epsilon_of, total
from fedquad_flwr.privacy.gaussian import share_of_noise, with_noise
from fedquad_flwr.privacy.spending import ACCOUNT_FILE, Account, Charge, sites_key
from fedquad_flwr.queries.messages import Reply, Task

# A private run drops the rules for rare classes, so its noise must be worth something in their
# place. This is the most for one run, at a site whose file sets no total.
MOST_FOR_A_RUN = 10.0
MOST_SUMS = 1_000_000  # of a run


class Asked(BaseModel):
    """What a task says of its noise. `plan` has the noise, rate and count of all the run's sums."""

    noise: float = Field(ge=0.05, le=1e7)
    rate: float = Field(gt=0, le=1)
    length: PositiveInt = Field(le=1 << 28)
    plan: list[tuple[float, float, PositiveInt]] = Field(max_length=16)


def check_demand(task: Task, settings: SiteSettings, is_tested: bool) -> None:
    """A site with `max-epsilon` is in private runs alone, and exposes no more images by scores."""
    if settings.max_epsilon is None:
        return
    cfg, demand = task.cfg, f"its {settings.source} has max-epsilon = {settings.max_epsilon:g}"
    needs = {
        "privacy.epsilon": cfg.privacy.epsilon is None or not cfg.data.private,
        f"privacy.unit={settings.privacy_unit}": cfg.privacy.unit != settings.privacy_unit,
        # Scores are exact, so they must always be of the same images, and never of others.
        f"data.test_fraction={DataConfig.test_fraction}": cfg.data.test_fraction
        != DataConfig.test_fraction,
        "eval.validation=0": cfg.eval.validation,
        "data.rules=2": cfg.data.rules != 2,
        "it left out of data.test_sites": is_tested,
    }
    if task.kind == "personal":
        raise Refusal(f"{demand}, so it doesn't score a model that had no noise")
    if lacking := [what for what, is_lacking in needs.items() if is_lacking]:
        raise Refusal(f"{demand}, so a run needs {' and '.join(lacking)}")


class Noising:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings, self.account = settings, Account(settings.home / ACCOUNT_FILE)

    def answer(self, task: Task, query: str, sites: list[str], exact: Callable[[], Reply]) -> Reply:
        """The reply with this site's share of the noise, for a sum of exactly these `sites`.

        Asked again, it gives the same numbers, so nothing is drawn or paid for twice.
        """
        try:
            asked = Asked.model_validate(task.details)
        except ValidationError as error:
            raise Refusal("the task doesn't state its noise properly") from error
        mechanism = _mechanism(task, asked.noise, asked.rate)
        charge = Charge(task.details["run"], query, task.cfg.privacy.unit, mechanism)
        earlier = self.account.answers(charge)
        if sites_key(sites) in earlier:
            return Reply(tensors=load(earlier[sites_key(sites)]))
        if not earlier:  # else it was begun with other sites, and only one such sum can be opened
            if self.account.is_charged(charge):
                raise Refusal("it has been in this sum already, and in later ones since")
            self._check_budget(task, asked, charge)
        reply, name = exact(), task.details["statistic"]
        noisy = with_noise(reply.tensors[name].numpy(), share_of_noise(asked.noise, len(sites)))
        reply.tensors[name] = torch.from_numpy(noisy)
        self.account.pay(charge, sites, save(reply.tensors))
        return reply

    def _check_budget(self, task: Task, asked: Asked, charge: Charge) -> None:
        """The whole run must fit, so that none is stopped half way with its budget gone."""
        settings, spent = self.settings, self.account.spending()
        own = spent.get((charge.run, charge.unit), Spending()) + Spending([charge.mechanism])
        sound = all(0.05 <= noise < math.inf and 0 < rate <= 1 for noise, rate, _ in asked.plan)
        run = total((_mechanism(task, noise, rate), n) for noise, rate, n in asked.plan)
        if not sound or not own <= run or run.total() > MOST_SUMS:
            raise Refusal("this sum is not in the run's plan")
        if settings.max_epsilon is None:
            if (needed := epsilon_of(run, settings.delta)) > MOST_FOR_A_RUN:
                raise Refusal(
                    f"it takes runs of up to epsilon {MOST_FOR_A_RUN:g}, and this one has "
                    f"{needed:.3g}. Its operator can set a max-epsilon in its {settings.source}"
                )
            return
        if any(unit != charge.unit for _, unit in spent):
            raise Refusal(
                "it has been in runs by another privacy.unit, whose epsilons don't add up"
            )
        others = [each for (name, _), each in spent.items() if name != charge.run]
        needed = epsilon_of(sum(others, run), settings.delta)
        if needed > settings.max_epsilon:
            so_far = epsilon_of(sum(others, Spending()), settings.delta)
            raise Refusal(
                f"its {settings.source} has max-epsilon = {settings.max_epsilon:g} at delta "
                f"{settings.delta:g}. It has spent {so_far:.3g}, and this run would make it "
                f"{needed:.3g}"
            )


def _mechanism(task: Task, noise: float, rate: float) -> Mechanism:
    """The server sees which sites answer, so drawing whole sites hides nothing."""
    return Mechanism(noise, 1.0 if task.cfg.privacy.unit == "client" else rate)
