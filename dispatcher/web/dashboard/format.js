// Formats numbers, sizes and times for people.

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

export function twoDecimals(value) {
  if (value > 0 && value < 0.005) return "<0.01";
  return value.toLocaleString("en", { maximumFractionDigits: 2 });
}

export const percentage = (part) => `${Math.round(part * 100)}%`;

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const words = (code) => code.replaceAll("_", " ");

export function dollars(amount) {
  const digits = amount && amount < 0.1 ? 4 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${amount.toLocaleString("en", options)}`;
}

export function size(bytes) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(bytes) / 10)));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Return a number of seconds in its two largest units, such as "3h 20m". */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const first = parts.findIndex(([amount, unit]) => amount >= 1 || unit === "s");
  const largest = parts.slice(first, first + 2);
  return largest.map(([amount, unit]) => Math.floor(amount) + unit).join(" ");
}

/** Return the time from `start` until `end`, or until now. Return null if there is no start. */
export function elapsed(start, end) {
  if (!start) return null;
  const until = end ? new Date(end) : Date.now();
  return duration((until - new Date(start)) / 1000);
}

export const moment = (time) =>
  time && new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
