// The table of slices, which can be sorted by any column and can show any metric.

const HIGHER_IS_BETTER = [
  "auc",
  "pr_auc",
  "accuracy",
  "precision",
  "recall",
  "f1",
  "r2",
  "coverage",
];

function sliceName(columns) {
  const parts = Object.entries(columns).map(([column, value], at) => [
    at > 0 && ", ",
    h("span.note.name", `${column} `),
    value === null ? h("em", "missing") : h("span.name", String(value)),
  ]);
  return h("span", parts);
}

/** The metrics that the gate names, those that it holds each slice to first. */
function gatedMetrics(gate, failures) {
  const rules = Object.entries(typeof gate === "object" ? (gate ?? {}) : {});
  const isForSlices = ([, rule]) => [rule].flat().some((one) => one?.each_slice);
  const failed = failures.filter(({ slice }) => Object.keys(slice).length > 0);
  return {
    bySlice: [
      ...failed.map(({ metric }) => metric),
      ...rules.filter(isForSlices).map(([key]) => key),
    ],
    all: rules.map(([key]) => key),
  };
}

function slicesCard({ slices, classes, failures }, gate) {
  const known = [...new Set(slices.flatMap((result) => Object.keys(result.metrics)))];
  const only = (keys) => [...new Set(keys)].filter((key) => known.includes(key));
  const gated = gatedMetrics(gate, failures);
  const usual = classes.length ? ["logloss", "auc"] : ["quantile_loss", "rmse", "r2"];
  const leading = only([...gated.bySlice, usual[0], ...gated.all, ...usual]);
  const failed = new Set(failures.map((failure) => JSON.stringify(failure.slice)));
  const hasFailed = (result) => failed.has(JSON.stringify(result.slice));
  const byText = new Intl.Collator("en", { numeric: true }).compare;
  const menu = h(
    "select",
    { "aria-label": "Metric", onchange: () => sortBy(null) },
    only([...leading, ...known]).map((key) => h("option", { value: key }, metricName(key))),
  );
  const [note, box] = [h("p.note"), h("div")];
  let [sorted, direction, size] = [null, 1, 10];

  /** Each has a title, the value to sort by, and the direction that a first click gives. */
  function columnsFor(key) {
    const worst = (name) => (HIGHER_IS_BETTER.includes(name) ? 1 : -1);
    const metric = (name) => ({
      title: metricName(name),
      value: (r) => r.metrics[name],
      first: worst(name),
    });
    const beside = (title, value, cell) =>
      slices.some((result) => value(result) != null) && { title, value, cell, first: worst(key) };
    const [ours, theirs] = [(r) => (r.compared ?? r.metrics)[key], (r) => r.baseline?.[key]];
    const spell = apart(slices.map((result) => result.metrics[key]));
    return [
      {
        title: "Slice",
        value: (result) => Object.entries(result.slice).join(),
        cell: (result) => [hasFailed(result) && badge("failed"), sliceName(result.slice)],
        first: 1,
      },
      { ...metric(key), cell: (result) => h("b", spell(result.metrics[key])) },
      {
        title: "Rows",
        value: (result) => result.rows,
        cell: (result) => count(result.rows),
        first: -1,
      },
      beside(
        "Interval",
        (result) => result.intervals?.[key]?.[worst(key) > 0 ? 1 : 0],
        (result) => h("span.note", interval(result.intervals?.[key])),
      ),
      beside("A constant", (result) => result.constant?.[key]),
      beside("Baseline", theirs),
      beside(
        "Change",
        (result) =>
          ours(result) == null || theirs(result) == null ? null : ours(result) - theirs(result),
        (result) => change(ours(result), theirs(result)),
      ),
      ...leading.filter((name) => name !== key).map(metric),
    ].filter(Boolean);
  }

  /** A slice without the value comes last, either way. */
  const order = (value, sign) => (a, b) => {
    const [x, y] = [value(a), value(b)];
    if (x == null || y == null) return (x == null) - (y == null);
    return sign * (typeof x === "string" ? byText(x, y) : x - y);
  };

  function sortBy(column) {
    direction = column && (column.title === sorted ? -direction : column.first);
    sorted = column?.title;
    const scrolled = box.firstChild.scrollLeft;
    draw();
    box.firstChild.scrollLeft = scrolled;
    box.querySelector("[aria-sort] button")?.focus({ preventScroll: true });
  }

  function draw() {
    const columns = columnsFor(menu.value);
    const chosen = columns.find(({ title }) => title === sorted);
    const cautious = columns.find(({ title }) => title === "Interval") ?? columns[1];
    const byWorst = order(cautious.value, cautious.first);
    const ranked = [...slices].sort(
      chosen
        ? order(chosen.value, direction)
        : (a, b) => hasFailed(b) - hasFailed(a) || byWorst(a, b),
    );
    const shown = ranked.length <= size + 2 ? ranked : ranked.slice(0, size);
    const drawn = table(
      columns.map(({ title }, at) => (at ? `#${title}` : title)),
      shown.map((result) => columns.map(({ cell, value }) => (cell ?? value)(result))),
    );
    drawn.querySelectorAll("th").forEach((heading, at) => {
      heading.replaceChildren(
        h("button.sort", { onclick: () => sortBy(columns[at]) }, columns[at].title),
      );
      if (columns[at] === chosen)
        heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    });
    const showAll = () => {
      size = Infinity;
      draw();
    };
    box.replaceChildren(drawn);
    if (shown.length < ranked.length)
      box.append(
        h("button.more", { onclick: showAll }, `Show all ${plural(ranked.length, "slice")}`),
      );
    note.textContent = chosen
      ? "Choose the heading again to reverse the order."
      : "Worst first, by the kinder end of the interval, so that chance in a small slice does not lead. Choose a heading to sort.";
  }

  draw();
  return h(".card.slices", h(".heading", h("h3", "Slices"), menu), note, box);
}
