"""What the planner would choose for one job, from a config alone."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dispatcher.agent.machine import measure
from dispatcher.config import Config
from dispatcher.fleet.catalogs import cached_types
from dispatcher.fleet.messages import Machine
from dispatcher.model.hardware import Measurement
from dispatcher.model.shape import Shape
from dispatcher.model.spec import JobSpec
from dispatcher.model.states import Reason
from dispatcher.model.units import format_duration, whole_cpus
from dispatcher.planner.costs import Option
from dispatcher.planner.forecast import Forecast
from dispatcher.planner.limits import Refusals
from dispatcher.planner.menu import Choice, Menu, listed_offers
from dispatcher.planner.projections import describe, weigh
from dispatcher.planner.queue import Queue
from dispatcher.planner.situation import Situation
from dispatcher.planner.usage import Tally
from dispatcher.store.apps import stored_speeds
from drivers.contract import Offer, Tenure


def explain_job(spec: JobSpec, config: Config) -> dict[str, Any]:
    """No cloud is asked, so there a type is as the config lists it."""
    now = time.time()
    shape = spec.shape(now)
    offers = {
        name: (listed_offers if driver.cloud else driver.offers)(cached_types(config, name))
        for name, driver in config.drivers.items()
    }
    menu = Menu(config.rules, offers, _this_machine(config, offers))
    forecast = Forecast(stored_speeds(config.state_dir, config.database, spec.app))
    situation = Situation(
        now, config.rules, menu, Queue(), forecast, Tally(), {}, {}, Refusals(), {}, {}, None
    )
    options, late = weigh(situation, shape)
    first = options[0].shape if options else shape.forms[0]
    return {
        "needs": {
            "cpus": whole_cpus(first.millicpus),
            "memory": first.memory,
            "disk": first.disk,
            "gpus": whole_cpus(first.gpu_share),
        },
        "eligible": [describe(situation, option) for option in options],
        "late": late,
        "rejected": [
            {
                "pool": choice.pool.name,
                "instance_type": choice.name,
                **({"variant": form.variant} if shape.variants else {}),
                **({"spot": True} if choice.spot else {}),
                "reason": reason.code,
                "detail": reason.message,
            }
            for form in shape.forms
            for choice, reason in _rejected(situation, form, options)
            if not (choice.spot and shape.spot == "never")
        ],
    }


def _rejected(
    situation: Situation, shape: Shape, options: list[Option]
) -> Iterator[tuple[Choice, Reason]]:
    taken = {option.choice for option in options if option.shape is shape}
    reasons = dict(situation.menu.rejected(shape))
    for choice in (choice for choice in situation.menu.choices if choice not in taken):
        seconds = situation.forecast.run_time(shape, situation.now, choice.host).mean
        takes = f"would take {format_duration(seconds)} after its boot"
        if shape.due is None:
            outdone = Reason(
                "projected_cost", f"{takes}, which costs over max_price_factor times the least"
            )
        else:
            outdone = Reason(
                "deadline",
                f"{takes}, and the deadline is in {format_duration(shape.due - situation.now)}",
            )
        yield choice, reasons.get(choice, outdone)


def _this_machine(config: Config, offers: Mapping[str, Sequence[Offer]]) -> Iterator[Measurement]:
    """A local pool with no types is this machine, which can be measured on the spot."""
    for name, (offer, *_) in ((name, each) for name, each in offers.items() if each):
        if offer.tenure is Tenure.OWNED and config.rules.pools[name].driver == "local":
            hardware = Machine.model_validate(measure(Path.home())).hardware()
            yield Measurement(name, offer.instance_type, offer.image, hardware, 0, None)
