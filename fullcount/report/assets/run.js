// The sections about a run: its rows, steps, findings and lineage.

const METRICS = {
  auc: "AUC",
  logloss: "Log loss",
  accuracy: "Accuracy",
  rmse: "RMSE",
  mae: "MAE",
  r2: "R²",
  pr_auc: "PR-AUC",
  precision: "Precision",
  recall: "Recall",
  f1: "F1",
  brier: "Brier score",
  bias: "Bias",
  calibration_error: "Calibration error",
  cost: "Cost a row",
  coverage: "Coverage",
  width: "Width of the range",
  quantile_loss: "Quantile loss",
};
const DROPPED_ROWS = {
  malformed: "could not be read",
  blank: "blank",
  repeated_header: "repeated the header",
  filtered: "left out by the filter",
  filtered_by_preprocessing_fn: "left out by the preprocessing_fn",
  missing_time: "without a time",
  too_old: "before the first split",
  in_gap: "in the gap between splits",
  missing_label: "without a label",
  missing_weight: "without a weight",
  unknown_class: "of a class that training never saw",
  outcome_not_over: "whose outcome is not known yet",
};

const dropped = (counts) => sum(Object.values(counts.rows_dropped ?? {}));
const reasons = (counts) =>
  Object.entries(counts.rows_dropped ?? {}).map(([why, rows]) => `${count(rows)} ${why}`);

/** `ledgers` are those of the steps that may have dropped rows. */
function rowTiles(rowsIn, ledgers, files) {
  const byReason = new Map();
  for (const [why, rows] of ledgers.flatMap((counts) => Object.entries(counts.rows_dropped ?? {})))
    byReason.set(why, (byReason.get(why) ?? 0) + rows);
  const lost = sum([...byReason.values()]);
  const lines = [...byReason]
    .sort((a, b) => b[1] - a[1])
    .map(([why, rows]) =>
      h("div", `${count(rows)} ${DROPPED_ROWS[why] ?? why.replaceAll("_", " ")}`),
    );
  return [
    tile("Rows read", count(rowsIn), files > 0 && `from ${plural(files, "file")}`),
    tile(
      "Rows dropped",
      count(lost),
      lost > 0 && [`${percent(lost / rowsIn)} of those read:`, lines],
    ),
  ];
}

function runTiles({ components, seconds }, lineage) {
  const steps = Object.values(components);
  const source = steps.find((step) => step.rows_in != null);
  // What statistics leave out still goes on to training, and the Evaluator drops rows again.
  const isAside = ([name, { artifacts }]) =>
    name.startsWith("Refit") || artifacts?.statistics || artifacts?.evaluation;
  const ledgers = Object.entries(components).filter((entry) => !isAside(entry));
  const reused = steps.filter((step) => step.cached).length;
  return [
    source &&
      rowTiles(
        source.rows_in,
        ledgers.map(([, step]) => step),
        lineage.inputs?.length,
      ),
    tile(
      "Time",
      duration(seconds),
      reused > 0 && `${reused} of ${plural(steps.length, "step")} cached`,
    ),
  ];
}

/** What ended a run before its last step. */
function ending({ status, error, components }, hasModel) {
  const steps = Object.keys(components);
  const at = steps.find((name) => components[name].state !== "complete");
  const how = {
    failed: "The run failed",
    stopped: "The run was stopped",
    interrupted: "The run was interrupted",
    running: "The run is still going",
    partial: `The run ended${steps.length ? ` after ${steps.at(-1)}` : ""}, as was asked`,
  }[status];
  if (!how) return null;
  return h(
    `.alert.ending.${status}`,
    h("b", `${how}${at ? ` at ${at}` : ""}.`),
    !hasModel && " It has no model.",
    error && h("pre", { role: "alert" }, error),
  );
}

function pipelineSection(run, lineage) {
  const { components } = run;
  const steps = Object.entries(components);
  if (!steps.length) return null;
  const total = sum(steps.map(([, step]) => step.seconds ?? 0));
  let before = 0;
  const rows = steps.map(([name, step]) => {
    const share = (step.seconds ?? 0) / (total || 1);
    const time = h(
      ".timeline",
      { "--start": before },
      bar(step.cached ? "reused" : "series0", share),
    );
    before += share;
    return [
      h("b", name),
      count(step.rows_in),
      count(step.rows_out),
      step.rows_in != null &&
        h(
          dropped(step) ? "span.lost" : "span",
          { title: reasons(step).join("\n") },
          count(dropped(step)),
        ),
      // A killed step had no chance to record its time.
      step.state !== "interrupted" && duration(step.seconds),
      step.rows_in > 0 && step.seconds > 0 && !step.cached && count(step.rows_in / step.seconds),
      time,
      h("span.note", step.state !== "complete" && badge(step.state), step.reason),
    ];
  });
  const headings = [
    "Step",
    "#Rows in",
    "#Rows out",
    "#Dropped",
    "#Time",
    "#Rows/s",
    "",
    "Why it ran or was reused",
  ];
  return section(
    "Pipeline",
    h(".tiles", runTiles(run, lineage)),
    flowDiagram(components),
    h(".card.steps", table(headings, rows)),
  );
}

function timeSplitSection(components) {
  const timeSplit = Object.values(components).find((step) => step.time_split)?.time_split;
  if (!timeSplit) return null;
  const rows = timeSplit.splits.map((period) => [
    h("b", period.split),
    count(period.rows),
    ...[period.from, period.to].map((end) => h("code", String(end ?? ""))),
  ]);
  return section(
    "Splits",
    h("p.note.sentence", "In order of ", h("b.name", timeSplit.column), "."),
    h(".card.splits", table(["Split", "#Rows", "From", "To"], rows)),
  );
}

function tablesSection(components, model) {
  const tables = Object.values(components).find((step) => step.tables)?.tables;
  if (!tables) return null;
  const rows = Object.entries(tables).flatMap(([name, related]) =>
    related.by.map((key, at) => [
      !at && h("b.name", name),
      !at && count(related.rows_in),
      !at && (reasons(related).join(", ") || "0"),
      !at && related.to && h("code", related.to),
      h("span.name", key.columns.join(", ") || "all rows"),
      count(key.without_key),
      percent(key.matched),
    ]),
  );
  const headings = ["Table", "#Rows", "Dropped", "Newest", "By", "#Without key", "#Rows matched"];
  const shares = Object.entries(model?.table_importances ?? {});
  const own = ["The rows themselves", Math.max(0, 1 - sum(shares.map(([, share]) => share)))];
  const gains = [...shares, own].sort((a, b) => b[1] - a[1]);
  return section(
    "Tables",
    h(".card.related", table(headings, rows)),
    shares.length > 0 &&
      h(
        ".card.gains",
        h("h3", "Importance by table"),
        rankedBars(gains.map(([name, share]) => [name, [share], percent(share)])),
      ),
  );
}

function findingsSection({ findings, components }) {
  const isByPartition = findings?.some((finding) => finding.partition);
  const draw = (shown) =>
    table(
      ["Kind", isByPartition ? "Split or partition" : "Split", "Feature", "Description"],
      shown.map((finding) => [
        badge(finding.kind, "stopped"),
        finding.split ?? h("span.name", finding.partition),
        h("b.name", finding.feature),
        finding.description,
      ]),
    );
  if (findings?.length)
    return section("Findings", h(".card.findings", abridged(findings, 10, "finding", draw)));
  const validated = Object.values(components).some((step) => step.artifacts?.anomalies);
  const text = validated
    ? "Validation found nothing to report."
    : "The data was not validated in this run.";
  return section("Findings", h("p.card.note", text));
}

function lineageSection(title, { inputs = [], code = [], settings = {}, versions = {}, model }) {
  const digest = (file) =>
    h("code", { title: file.digest }, file.digest?.replace(/^\w+:/, "").slice(0, 12));
  const drawInputs = (shown) =>
    table(
      ["Input", "#Rows in", "#Rows out", "#Dropped", inputs[0].digest ? "Digest" : ""],
      shown.map((file) => [
        h("code", file.path),
        count(file.rows_in),
        count(file.rows_out),
        reasons(file).join(", ") || "0",
        digest(file),
      ]),
    );
  const spelled = (value) => h("code", typeof value === "string" ? value : JSON.stringify(value));
  const pairs = (heading, values) =>
    table(
      [heading, ""],
      Object.entries(values).map(([key, value]) => [key, spelled(value)]),
    );
  const parts = [
    inputs.length > 0 && abridged(inputs, 5, "file", drawInputs),
    code.length > 0 &&
      table(
        ["Code or schema", "Digest"],
        code.map((file) => [h("code", file.path), digest(file)]),
      ),
    model && table(["Model"], [[h("code", model)]]),
    Object.keys(settings).length > 0 &&
      folded("Settings", () => Object.entries(settings).map((entry) => pairs(...entry))),
    Object.keys(versions).length > 0 && folded("Versions", () => pairs("Library", versions)),
  ];
  return parts.some(Boolean) && section(title, h(".card.lineage", parts));
}
