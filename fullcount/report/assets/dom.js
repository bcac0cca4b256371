// Building elements. Text only ever becomes a text node.

// A table's cell keeps text up to this long on one line, and gives longer text about as much room.
const SHORT_TEXT = 22;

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

const seriesClass = (index) => `series${index % 5}`;

/**
 * A heading that starts with # marks a column of numbers. Cells that are plain numbers get the
 * digits that tell them from the others in their column. A table too wide for the page scrolls.
 */
function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.startsWith("#") ? ".number" : ""));
  const spells = headings.map((_, at) => apart(rows.map((row) => row[at])));
  function cell(tag, content, at) {
    const made = h(tag + kinds[at], typeof content === "number" ? spells[at](content) : content);
    const canWrap = tag === "th" || !kinds[at];
    if (canWrap && made.textContent.length > SHORT_TEXT) made.classList.add("long");
    return made;
  }
  const line = (tag, cells) =>
    h(
      "tr",
      cells.map((content, at) => cell(tag, content, at)),
    );
  const head = line(
    "th",
    headings.map((text) => text.replace(/^#/, "")),
  );
  return h(
    ".scrolls",
    h(
      "table",
      h("thead", head),
      h(
        "tbody",
        rows.map((row) => line("td", row)),
      ),
    ),
  );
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
  h("section", { id: title.toLowerCase(), tabindex: -1 }, h("h2", title), content);
const tile = (label, value, note) =>
  h(".tile", h(".label", label), h(".value", value), note && h(".note", note));
const badge = (text, kind = text) => h(`span.badge.${kind}`, text);
