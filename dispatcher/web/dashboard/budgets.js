// What users have spent, and how much of their budgets is spent, held and left.

import { h } from "./dom.js";
import { dollars, moment, number } from "./format.js";
import { link, table } from "./parts.js";

/** A budget gets a warning once this part of it is spent or held. */
const NEAR_LIMIT = 0.8;

/** Return the user's figures. What running work has cost so far counts as spent, not as held. */
function standing(user) {
  const spent = user.spent + user.accruing;
  const held = Math.max(0, (user.at_stake ?? 0) - user.accruing);
  if (!user.budget) return { spent, held };
  let warning = null;
  if (spent >= user.budget.amount) warning = "used up";
  else if (spent + held >= NEAR_LIMIT * user.budget.amount) warning = "near the limit";
  return { spent, held, warning };
}

/** Return a sentence if the user's budget is nearly or wholly taken, and otherwise null. */
export function budgetWarning(user) {
  const { spent, held, warning } = standing(user);
  if (!warning) return null;
  const { amount, renews_at } = user.budget;
  return `The budget of ${dollars(amount)} is ${warning}, with ${dollars(spent)} spent and `
    + `${dollars(held)} held for work under way. It renews on ${moment(renews_at)}.`;
}

function budgetCell(user) {
  if (!user.budget) return h("span.quiet", "no budget");
  const { spent, held, warning } = standing(user);
  const { amount, per } = user.budget;
  const percent = (part) => `${Math.min(100, amount ? (100 * part) / amount : 100).toFixed(1)}%`;
  let tone = "active";
  if (warning) tone = spent >= amount ? "bad" : "odd";
  return h(`span.budget.${tone}`,
    h("svg", { "aria-hidden": "true" },
      h("rect.held", { width: percent(spent + held), height: "100%" }),
      h("rect.spent", { width: percent(spent), height: "100%" })),
    `${dollars(amount)} a ${per} `,
    warning && h(`span.badge.${tone}`, warning));
}

function spentCell(user) {
  const per = user.budget?.per ?? "month";
  const period = per === "day" ? "today" : `this ${per}`;
  return [dollars(standing(user).spent), " ", h("small", period)];
}

/** Return a table of the users who can have jobs. */
export function userTable(users) {
  const columns = [
    ["User", (user) => link(h("bdi", user.name), "jobs", { user: user.name }), "name"],
    ["Spent", spentCell, "number"],
    ["Held", (user) => user.budget && dollars(standing(user).held), "number"],
    ["Budget", budgetCell, "whole"],
    ["Running", (user) => number(user.running.containers), "number"],
    ["Share", (user) => number(user.share), "number"],
  ];
  const submitters = users.filter((user) => user.role !== "viewer");
  return table("Users", columns, submitters, "There are no users.");
}
