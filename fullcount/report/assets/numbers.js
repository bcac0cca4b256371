"use strict";
// Spelling numbers, shares and times.

// Doubles that differ by less than this share of their size differ by rounding.
const ROUNDING = 1e-12;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => (value == null ? "" : Math.round(value).toLocaleString("en-US"));
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

function number(value, digits = 4) {
  if (typeof value !== "number") return value === "NaN" ? "undefined" : (value ?? "");
  const size = Math.abs(value);
  const isLong = size >= 10 ** (2 * digits + 1) || (size > 0 && size < 1e-4);
  if (isLong) return value.toExponential(digits - 1).replace("+", "");
  if (size >= 10 ** (digits - 1)) return count(value);
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** A `number` for values that are read together. It adds digits until no two of them look alike. */
function apart(values, least = 4) {
  const sorted = [...new Set(values.filter(Number.isFinite))].sort((a, b) => a - b);
  const differ = (a, b) =>
    Math.abs(a - b) > ROUNDING * Math.abs(a) || (a !== b && [a, b].every(Number.isSafeInteger));
  const [low, high] = [sorted[0], sorted.at(-1)];
  // Two digits of their range, however far from zero it lies.
  const ofRange = differ(low, high) ? Math.round(Math.log10(Math.abs(high / (high - low)))) + 2 : 0;
  const spelled = new Map();
  sorted.forEach((value, at) => {
    const near = [sorted[at - 1], sorted[at + 1]].filter((other) => differ(value, other ?? value));
    let digits = Math.min(17, Math.max(least, ofRange));
    while (digits < 17 && near.some((other) => number(other, digits) === number(value, digits)))
      digits += 1;
    spelled.set(value, number(value, digits));
  });
  return (value) => spelled.get(value) ?? number(value, least);
}

function range([low, high], spell = apart([low, high])) {
  return low === high ? spell(low) : `${spell(low)} to ${spell(high)}`;
}

/** Never rounds a share to 0% or 100% unless it is exactly that. */
function percent(share) {
  if (share == null) return "";
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${+(100 * share).toFixed(1)}%`;
}

function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 100) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}
