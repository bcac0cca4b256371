"use strict";
// Building elements and spelling numbers. Text only ever becomes a text node.

function filled(node, classes, children) {
  if (classes.length) node.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child === null || child === undefined || child === false) continue;
    if (child.constructor !== Object) node.append(child);
    else
      for (const [key, value] of Object.entries(child)) {
        if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
        else if (key.startsWith("--")) node.style.setProperty(key, value);
        else if (value !== undefined) node.setAttribute(key, value);
      }
  }
  return node;
}

/** `h("td.number", {title: "…"}, "12")`. A plain object among the children holds attributes. */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElement(tag || "div"), classes, children);
}

function svg(name, ...children) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => (value == null ? "" : Math.round(value).toLocaleString("en-US"));
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const dropped = (counts) => sum(Object.values(counts.rows_dropped ?? {}));
const seriesClass = (index) => `series${index % 5}`;

function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  const isLong = size >= 10 ** (2 * digits + 1) || (size > 0 && size < 1e-4);
  if (isLong) return value.toExponential(digits - 1).replace("+", "");
  if (size >= 10 ** (digits - 1)) return count(value);
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** Never rounds a share to 0% or 100% unless it is exactly that. */
function percent(share) {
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

const reasons = (counts) =>
  Object.entries(counts.rows_dropped ?? {}).map(([why, rows]) => `${count(rows)} ${why}`);

/** A heading that starts with # marks a column of numbers. */
function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith("#") ? ".number" : ""));
  const head = headings.map((text, at) => h(`th${kinds[at]}`, text.replace(/^#/, "")));
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((cell, at) => h(`td${kinds[at]}`, cell)),
    ),
  );
  return h(".scrolls", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Draws the first few items, and the rest on request. */
function abridged(items, shown, noun, draw) {
  if (items.length <= shown + 2) return draw(items);
  const all = { onclick: () => box.replaceChildren(draw(items)) };
  const box = h(
    "div",
    draw(items.slice(0, shown)),
    h("button.more", all, `Show all ${plural(items.length, noun)}`),
  );
  return box;
}

/** A closed section whose content is made when it is first opened. */
function folded(title, draw) {
  const box = h("details", h("summary", title));
  box.addEventListener("toggle", () => box.append(h("div", draw())), { once: true });
  return box;
}

const section = (title, ...content) =>
  h("section", { id: title.toLowerCase() }, h("h2", title), content);
const tile = (label, value, note) =>
  h(".tile", h(".label", label), h(".value", value), note && h(".note", note));
const badge = (text, kind = text) => h(`span.badge.${kind}`, text);
