"""Decides which containers run where and which workers to launch or stop, and can say why.

Code outside this package imports only from here. docs/internals/architecture.md maps the inside.
"""

from dispatcher.planner.cluster.capacity import gpus_claimed
from dispatcher.planner.cluster.state import RECONNECT_GRACE
from dispatcher.planner.explain import HELD, LATE, NO_GRANT, STARTING, Explainer
from dispatcher.planner.forecast.figures import Forecast, Request, Use
from dispatcher.planner.forecast.forecaster import Forecaster
from dispatcher.planner.inputs import Changed, Inputs
from dispatcher.planner.offers.catalog import CatalogEntry, OfferCatalog, listed_offers
from dispatcher.planner.offers.disks import with_disk
from dispatcher.planner.offers.feasibility import fits, mismatches
from dispatcher.planner.offers.launch_backoff import Block, LaunchBackoff, Scope, ScopeKind
from dispatcher.planner.offers.launch_limits import LaunchLimits
from dispatcher.planner.offers.load import Load
from dispatcher.planner.plan import Drain, Launch, Plan, Start, Terminate
from dispatcher.planner.planner import Planner
from dispatcher.planner.policy.budget_holds import cost_still_to_come
from dispatcher.planner.policy.budgets import Budgets
from dispatcher.planner.policy.cost import LaunchOption
from dispatcher.planner.policy.fair_share import FairShare
from dispatcher.planner.policy.min_workers import counts_for_minimum
from dispatcher.planner.policy.scale_down import BILLED_AT_LEAST
from dispatcher.planner.projections import Projection, project, rank_options
from dispatcher.planner.usage import UsageTotals
from dispatcher.planner.vacancy import Free, Launchable, free_capacity, launchable_types

__all__ = [
    "BILLED_AT_LEAST",
    "HELD",
    "LATE",
    "NO_GRANT",
    "RECONNECT_GRACE",
    "STARTING",
    "Block",
    "Budgets",
    "CatalogEntry",
    "Changed",
    "Drain",
    "Explainer",
    "FairShare",
    "Forecast",
    "Forecaster",
    "Free",
    "Inputs",
    "Launch",
    "LaunchBackoff",
    "LaunchLimits",
    "LaunchOption",
    "Launchable",
    "Load",
    "OfferCatalog",
    "Plan",
    "Planner",
    "Projection",
    "Request",
    "Scope",
    "ScopeKind",
    "Start",
    "Terminate",
    "UsageTotals",
    "Use",
    "cost_still_to_come",
    "counts_for_minimum",
    "fits",
    "free_capacity",
    "gpus_claimed",
    "launchable_types",
    "listed_offers",
    "mismatches",
    "project",
    "rank_options",
    "with_disk",
]
