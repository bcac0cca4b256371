// The gate's verdict, and the section about the evaluation: metrics and plots.

const SHOWN_CLASSES = 12;
const metricName = (key) => METRICS[key] ?? key;
const interval = (pair) => pair && range(pair, apart(pair, 3));

function change(value, other) {
  if (value == null || other == null || value === other) return "";
  return `${value > other ? "+" : "−"}${number(Math.abs(value - other), 2)}`;
}

function verdict({ evaluation, pushed }) {
  const pushedTo = pushed && [" It was published to ", h("code", pushed), "."];
  if (evaluation?.blessed == null) return pushed && h("p.note", pushedTo);
  const { blessed, checks, failures, baseline } = evaluation;
  const against = baseline
    ? `The baseline is the model of ${baseline.run_id ? `run ${baseline.run_id}` : "an earlier run"}.`
    : "There is no earlier model to compare it with.";
  const passed = checks
    ? `${count(checks - failures.length)} of ${plural(checks, "check")} passed.`
    : "No check applied.";
  const list = (shown) =>
    h(
      "ul",
      shown.map((failure) => h("li", failure.description)),
    );
  return h(
    `.alert.verdict.${blessed ? "complete" : "failed"}`,
    h("b", blessed ? "The gate accepted this model. " : "The gate rejected this model. "),
    `${passed} ${against}`,
    pushedTo,
    failures.length > 0 && abridged(failures, 5, "failure", list),
  );
}

function evaluationSection(evaluation, gate, model) {
  if (!evaluation) return null;
  const { label, rows, baseline, test } = evaluation;
  const classes = evaluation.classes.map((name) => className(model, name));
  const positive = className(model, evaluation.positive ?? classes[1]);
  const sides = [
    ["This model", evaluation],
    ["Baseline", baseline],
    ["Test", test],
  ];
  const plot = (key, points) => sides.map(([name, side]) => [name, points(side?.[key] ?? [])]);
  const bins = plot("calibration", (points) => points.map((bin) => [bin.predicted, bin.observed]));
  const watched = classes.length === 2 ? `that ${label} is ${positive}` : "of the predicted class";
  const kind = classes.length ? `Mean probability ${watched}` : "Mean prediction";
  const confusion = evaluation.confusion && confusionCard(classes, evaluation.confusion);
  return section(
    "Evaluation",
    h(
      "p.note.sentence",
      `On ${plural(rows, evaluation.training ? "row" : "eval row")}, with 95% intervals.`,
      classes.length === 2 && [" The positive class is ", h("b.name", String(positive)), "."],
      evaluation.decision &&
        ` Classes are decided at a threshold of ${number(evaluation.decision.threshold)}.`,
      baseline?.rows < rows &&
        ` The baseline and the change are on ${count(baseline.rows)} of them.`,
    ),
    h(".card.metrics", metricsTable(evaluation)),
    h(
      ".pair",
      evaluation.roc &&
        h(
          ".card.roc",
          h("h3", classes.length > 2 ? "ROC, the mean over the classes" : "ROC"),
          h("p.note", "True against false positive rate."),
          squarePlot(
            "ROC",
            plot("roc", (points) => points),
            false,
          ),
        ),
      evaluation.calibration?.length > 0 &&
        h(
          ".card.calibration",
          h("h3", "Calibration"),
          h("p.note.name", `${kind} (across), and what was observed (up).`),
          squarePlot("Calibration", bins, true),
        ),
      classes.length === 2 && confusion,
    ),
    classes.length > 2 && confusion,
    evaluation.slices.length > 0 && slicesCard(evaluation, gate),
  );
}

/** For a run without an Evaluator. */
function trainerMetricsSection(judged) {
  if (!Object.keys(judged?.metrics ?? {}).length) return null;
  return section("Evaluation", h(".card.metrics", metricsTable(judged)));
}

function metricsTable({
  metrics,
  intervals,
  constant,
  compared = metrics,
  baseline,
  test,
  training,
}) {
  const rows = Object.entries(metrics).map(([key, value]) => {
    const beside = [constant, baseline?.metrics, test?.metrics, training?.metrics];
    const spell = apart([value, ...beside.map((side) => side?.[key])]);
    return [
      metricName(key),
      h("b", spell(value)),
      ...(intervals ? [h("span.note", interval(intervals[key]))] : []),
      ...(constant ? [spell(constant[key])] : []),
      ...(baseline
        ? [spell(baseline.metrics[key]), change(compared[key], baseline.metrics[key])]
        : []),
      ...(test ? [spell(test.metrics[key])] : []),
      ...(training ? [spell(training.metrics[key])] : []),
    ];
  });
  const others = [
    intervals && "#Interval",
    constant && "#A constant",
    baseline && ["#Baseline", "#Change"],
    test && `#Test, ${plural(test.rows, "row")}`,
    training && "#On eval, in training",
  ];
  return table(["Metric", "#This model", ...others.flat().filter(Boolean)], rows);
}

/** Lines beside the diagonal, on two axes with one range. `lines` are [name, points]. */
function squarePlot(title, lines, hasDots) {
  const values = lines.flatMap(([, points]) => points.flat());
  const levels = ticks(Math.min(...values), Math.max(...values), 5);
  const [labels, spell] = [levels.map(apart(levels)), apart(hasDots ? values : [])];
  const [size, left, edge, bottom] = [260, roomFor(labels), 14, 24];
  const stride = Math.ceil((roomFor(labels) * (levels.length - 1)) / size); // Long labels need room.
  const place = (value) => (size * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const [x, y] = [(value) => left + place(value), (value) => edge + size - place(value)];
  const [low, high] = [levels[0], levels.at(-1)];
  const dot = ([across, up], at) =>
    svg(
      `circle.${seriesClass(at)}`,
      { cx: x(across), cy: y(up), r: 3 },
      svg("title", `${spell(across)} predicted, ${spell(up)} observed`),
    );
  const drawn = lines.map(([, points], at) => [
    points.length > 0 &&
      svg(`polyline.${seriesClass(at)}`, {
        points: points.map(([across, up]) => `${x(across)},${y(up)}`).join(" "),
      }),
    hasDots && points.map((point) => dot(point, at)),
  ]);
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${left + size + 2 * edge} ${edge + size + bottom}` },
    { role: "img", "aria-label": title },
    levels.map((level, at) => [
      svg("line", { x1: x(low), x2: x(high), y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, labels[at]),
      at % stride === 0 &&
        svg("text", { x: x(level), y: y(low) + 18, "text-anchor": "middle" }, labels[at]),
    ]),
    svg("line.diagonal", { x1: x(low), y1: y(low), x2: x(high), y2: y(high) }),
    drawn.reverse(),
  );
  const key = lines.map(
    ([name, points], at) => points.length > 0 && h("span.split", h(`i.${seriesClass(at)}`), name),
  );
  return h(".plot", chart, h("p.note.key", key));
}

function confusionCard(classes, confusion) {
  const places = classes
    .map((_, at) => at)
    .sort((a, b) => sum(confusion[b]) - sum(confusion[a]))
    .slice(0, SHOWN_CLASSES)
    .sort((a, b) => a - b);
  const name = (at) => h("span.name", String(classes[at]));
  const cell = (row, column) => h(row === column ? "b" : "span", number(confusion[row][column], 6));
  const some = classes.length > places.length && ` Only the ${places.length} commonest classes.`;
  return h(
    ".card.confusion",
    h("h3", "Confusion"),
    h("p.note", "Rows, or their weight, by true class (down) and predicted class (across).", some),
    table(
      ["", ...places.map((at) => `#${classes[at]}`)],
      places.map((row) => [name(row), ...places.map((column) => cell(row, column))]),
    ),
  );
}
