"""`GET /api/v1/users`: each user's limits, current use and spending."""

from aiohttp import web

from dispatcher import clock
from dispatcher.core.queries import Spending, UserStatus
from dispatcher.model.money import SECONDS_PER_DAY
from dispatcher.model.shape import WHOLE_GPU
from dispatcher.model.units import MILLICPUS
from dispatcher.model.users import Budget, User
from dispatcher.web import replies
from dispatcher.web.encoding import JsonResponse, format_known_time
from dispatcher.web.requests import LEADERSHIP, caller, loop_of
from dispatcher.web.routes import ALL_ROLES, Routes
from dispatcher.web.views import limits_view

routes = Routes()


@routes.get("/api/v1/users", ALL_ROLES)
async def list_users(request: web.Request) -> JsonResponse[replies.Users]:
    """List every user, or for the role `user` only the caller."""
    queries, now = loop_of(request.app[LEADERSHIP]).queries, clock.now()
    own = caller(request).restricted_to
    names = [own] if own else sorted(queries.rules.users)
    statuses, spending = queries.users(names, now), queries.spending(names, now)
    items = [
        _view(name, queries.rules.user(name), statuses[name], spending[name], now) for name in names
    ]
    return JsonResponse({"items": items})


def _view(
    name: str, user: User, status: UserStatus, spending: Spending, now: float
) -> replies.User:
    return {
        "name": name,
        "role": user.role,
        "share": user.share,
        "limits": limits_view(user.limits),
        "running": {
            "containers": status.containers,
            "cpus": status.cpus / MILLICPUS,
            "gpus": status.gpus / WHOLE_GPU,
        },
        "queued": status.queued,
        "recent_use": status.recent_use / MILLICPUS,
        "budget": _budget_view(user.budget, now) if user.budget else None,
        "spent": status.spent,
        "accruing": spending.accruing,
        "at_stake": status.on_hold if user.budget else None,
        "cost_today": spending.today,
    }


def _budget_view(budget: Budget, now: float) -> replies.Budget:
    return {
        "amount": budget.amount,
        "per": budget.per,
        "stop_running": budget.stop_running,
        "renews_at": format_known_time(budget.days(now).stop * SECONDS_PER_DAY),
    }
