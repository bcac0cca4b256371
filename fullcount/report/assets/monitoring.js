// The pages of `evaluate` and `backtest`: a model on new rows, and over time.

/** A chart for each column whose slices are days. */
function daysSection({ slices, classes, training }) {
  const loss = classes.length ? "logloss" : "rmse";
  const byColumn = new Map();
  for (const result of slices) {
    const [[column, day], ...others] = Object.entries(result.slice);
    if (others.length || !/^\d{4}-\d\d-\d\d$/.test(day)) continue;
    if (!byColumn.has(column)) byColumn.set(column, []);
    byColumn.get(column).push({ day, ...result });
  }
  const charts = [...byColumn].map(([column, days]) =>
    lineChart(
      `${metricName(loss)} by ${column}`,
      days.map(({ day }) => [Date.parse(day), day]),
      [
        ["This model", days.map(({ metrics }) => metrics[loss])],
        ["A constant", days.map(({ constant }) => constant?.[loss])],
        ["On eval, in training", days.map(() => training.metrics[loss])],
      ],
    ),
  );
  return charts.length > 0 && section("Days", charts);
}

function driftSection({ drift, prediction_drift: predictions }) {
  if (!predictions) return null;
  const row = (entry) => [
    entry.column == null ? h("b", "Predictions") : h("b.name", entry.column),
    entry.drifted && badge("drifted", "stopped"),
    number(entry.distance, 2),
    entry.importance != null && percent(entry.importance),
    entry.description,
  ];
  const draw = (shown) =>
    table(["Column", "", "#Distance", "#Importance", "The largest change"], shown.map(row));
  return section(
    "Drift",
    h(
      "p.note.sentence",
      "The distance is the share of rows that would have to change to look as in training. ",
      "The importance is the column's share of the model's gain.",
    ),
    h(".card.findings", abridged([predictions, ...drift], 12, "row", draw)),
  );
}

function newRowsPage({ evaluation, input }) {
  const { metrics, training, drift, blessed, failures, checks } = evaluation;
  const list = (shown) => h("ul", shown.map((failure) => h("li", failure.description)));
  const drifted = drift.filter((entry) => entry.drifted);
  const metricTile = (key) => {
    const [now, then] = [metrics[key], training.metrics[key]];
    const spell = apart([now, then]);
    return tile(metricName(key), spell(now), then != null && `${spell(then)} in training`);
  };
  return {
    subtitle: ["On ", h("span.name", input)],
    alerts: [
      blessed != null &&
        h(
          `.alert.verdict.${blessed ? "complete" : "failed"}`,
          h("b", blessed ? "Within the gate's limits. " : "Beyond the gate's limits. "),
          `${count(checks - failures.length)} of ${plural(checks, "check")} passed.`,
          failures.length > 0 && abridged(failures, 5, "failure", list),
        ),
      evaluation.notes.map((note) => h("p.alert.stopped", note)),
    ],
    tiles: [
      rowTiles(evaluation.rows_in, [evaluation], 0),
      ["auc", "logloss", "rmse", "r2"].filter((key) => key in metrics).map(metricTile),
      drift.length > 0 &&
        tile(
          "Inputs that drifted",
          `${count(drifted.length)} of ${count(drift.length)}`,
          `with ${percent(Math.min(1, sum(drifted.map((entry) => entry.importance))))} of the importance`,
        ),
    ],
    sections: [
      daysSection(evaluation),
      driftSection(evaluation),
      thresholdsSection({ ...evaluation, positive: evaluation.positive ?? evaluation.classes[1] }),
      Object.keys(metrics).length > 0 && evaluationSection(evaluation),
    ],
  };
}

function backtestPage({ backtest: { periods, ageing, loss, time } }) {
  const other = loss === "logloss" ? "auc" : "r2";
  const brief = (moment) => String(moment).replace(/T00:00:00Z?$/, "");
  const signed = (share) => `${share > 0 ? "+" : ""}${+(100 * share).toFixed(2)}%`;
  const spell = apart(periods.flatMap(({ metrics, constant }) => [metrics[loss], constant[loss]]));
  const periodRow = ({ start, end, train_rows: trained, rows, metrics, constant }) => [
    ...[start, end].map((moment) => h("code", brief(moment))),
    ...[trained, rows].map(count),
    h("b", spell(metrics[loss])),
    spell(constant[loss]),
    metrics[other],
  ];
  const ageRow = (age) => [
    plural(age.age, "period"),
    plural(age.periods, "period"),
    ...[age.loss, age.fresh_loss].map(apart([age.loss, age.fresh_loss])),
    h("b", signed(age.increase)),
  ];
  const days = new Set(periods.map(({ start }) => String(start).slice(0, 10)));
  const areDays = days.size === periods.length;
  const [name, oldest] = [metricName(loss), ageing.at(-1)];
  return {
    subtitle: [`A backtest over ${plural(periods.length, "period")} of `, h("span.name", time)],
    tiles: ageing.length > 0 && [
      tile(`${name} of a fresh model`, number(ageing[0].loss), "over all periods"),
      ageing.length > 1 && tile("One period older", signed(ageing[1].increase), "in loss"),
      ageing.length > 2 && tile(`${plural(oldest.age, "period")} older`, signed(oldest.increase), "in loss"),
    ],
    sections: [
      ageing.length > 1 &&
        section(
          "Ageing",
          h("p.note.sentence", "What it costs to keep a model, against a fresh one on the same rows."),
          lineChart(
            "Loss by the model's age in periods",
            ageing.map(({ age }) => [age, String(age)]),
            [[`${name}, over a fresh model's`, ageing.map(({ increase }) => increase)]],
            { spell: signed },
          ),
          h(".card", table(["Age", "Judged on", `#${name}`, "#A fresh model", "#Increase"], ageing.map(ageRow))),
        ),
      section(
        "Periods",
        lineChart(
          `${name} by period`,
          periods.map(({ start }, at) => [at, String(start).slice(0, areDays ? 10 : 16)]),
          [
            ["A fresh model", periods.map(({ metrics }) => metrics[loss])],
            ["A constant", periods.map(({ constant }) => constant[loss])],
          ],
        ),
        h(
          ".card",
          table(
            ["From", "Before", "#Train rows", "#Rows", `#${name}`, "#A constant", `#${metricName(other)}`],
            periods.map(periodRow),
          ),
        ),
      ),
    ],
  };
}
