// Formats numbers, times and errors for display.
// The locale is always English, like the rest of the page.

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const hundredths = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const dayOfYear = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

/** @param {number} value */
export const percent = (value) => `${(value < 1 || value > 99 ? hundredths : tenths).format(value)}%`;

/** @param {number} value */
export const rate = (value) => `${(value < 100 ? tenths : short).format(value)}/s`;

/** @param {number} value */
export function millis(value) {
  if (value >= 1000) return `${tenths.format(value / 1000)} s`;
  return `${value < 10 ? tenths.format(value) : Math.round(value)} ms`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** @param {string | number} time */
export const clock = (time) => timeOfDay.format(new Date(time));

/** Returns the time of day, with the date unless that is today. @param {string | number} time */
export function moment(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? clock(time) : `${dayOfYear.format(date)}, ${clock(time)}`;
}

/** @param {number} number @param {string} noun */
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {unknown} error */
export const cause = (error) => (error instanceof Error ? error.message : String(error));

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
