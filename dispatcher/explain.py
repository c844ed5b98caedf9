"""What the planner would choose for one job, from a config alone."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dispatcher.agent.machine import measure
from dispatcher.config import Config
from dispatcher.fleet.catalogs import cached_types
from dispatcher.fleet.messages import Machine
from dispatcher.model.hardware import Measurement
from dispatcher.model.spec import JobSpec
from dispatcher.model.units import whole_cpus
from dispatcher.planner.menu import Menu, listed_offers
from drivers.contract import Offer, Tenure


def explain_job(spec: JobSpec, config: Config) -> dict[str, Any]:
    """No cloud is asked, so there a type is as the config lists it."""
    shape = spec.shape()
    offers = {
        name: (listed_offers if driver.cloud else driver.offers)(cached_types(config, name))
        for name, driver in config.drivers.items()
    }
    menu = Menu(config.rules, offers, _this_machine(config, offers))
    return {
        "needs": {
            "cpus": whole_cpus(shape.millicpus),
            "memory": shape.memory,
            "disk": shape.disk,
            "gpus": whole_cpus(shape.gpu_share),
        },
        "eligible": [
            {
                "pool": choice.pool.name,
                "instance_type": choice.name,
                "variant": "default",
                "spot": choice.spot,
                "price": choice.price,
            }
            for choice in menu.eligible(shape)
        ],
        "rejected": [
            {
                "pool": choice.pool.name,
                "instance_type": choice.name,
                **({"spot": True} if choice.spot else {}),
                "reason": reason.code,
                "detail": reason.message,
            }
            for choice, reason in menu.rejected(shape)
            if not (choice.spot and shape.spot == "never")
        ],
    }


def _this_machine(config: Config, offers: Mapping[str, Sequence[Offer]]) -> Iterator[Measurement]:
    """A local pool with no types is this machine, which can be measured on the spot."""
    for name, (offer, *_) in ((name, each) for name, each in offers.items() if each):
        if offer.tenure is Tenure.OWNED and config.rules.pools[name].driver == "local":
            hardware = Machine.model_validate(measure(Path.home())).hardware()
            yield Measurement(name, offer.instance_type, offer.image, hardware, 0, None)
