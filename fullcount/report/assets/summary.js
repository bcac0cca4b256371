// The opening of a run's page, for the reader who decides whether to use the model.

/** The model's target and results: the evaluation's, or else the Trainer's. Null without any. */
function judgement({ run, model, lineage }) {
  const label = run?.evaluation?.label ?? model?.label ?? lineage.settings?.Trainer?.label;
  const hasFigures = (source) => Object.keys(source?.metrics ?? {}).length > 0;
  const results = [run?.evaluation, model, run].find(hasFigures);
  if (!results && !model) return null;
  const judged = { ...model, ...(results === run?.evaluation && results) };
  const classes = judged.classes ?? [];
  return {
    ...judged,
    label,
    classes,
    positive: judged.positive ?? classes[1],
    rows: judged.rows ?? model?.eval_rows,
    metrics: results?.metrics ?? {},
    constant: results?.constant ?? {},
  };
}

const named = (text) => h("b.name", String(text));
const className = (model, value) => (model?.is_boolean ? Boolean(value) : value);
const outcomeName = (judged) => [
  named(judged.label),
  " is ",
  named(className(judged, judged.positive)),
];
const listed = (items) =>
  items.map((item, at) => [at > 0 && (at < items.length - 1 ? ", " : " and "), item]);
const lossOf = (metrics) => ["quantile_loss", "logloss", "rmse"].find((key) => key in metrics);

function whatIsPredicted(judged, settings) {
  const { label, classes, quantile } = judged;
  const { outcome, derive } = settings.ExampleGen ?? {};
  const few = classes.length <= 6 && [": ", listed(classes.map(named))];
  let lead = ["Predicts ", named(label ?? "the label")];
  if (classes.length === 2) lead = ["Predicts whether ", outcomeName(judged)];
  else if (classes.length) lead.push(`, as one of ${count(classes.length)} classes`, few);
  else if (quantile)
    lead = [
      "Predicts the value that ",
      named(label),
      ` stays under in ${percent(quantile)} of rows`,
    ];
  else if (judged.task === "regression") lead = ["Predicts the value of ", named(label)];
  const meaning = outcome
    ? [
        [
          h("code", outcome.value),
          " of the ",
          named(outcome.table),
          ` in the next ${outcome.within},`,
        ],
        [" for each ", listed(outcome.each.map(named)), ` every ${outcome.every}`],
      ]
    : Object.hasOwn(derive ?? {}, label) && h("code", derive[label]);
  return [
    h("p.lead", lead, "."),
    meaning && h("p", h("span.name", label), " stands for ", meaning, "."),
  ];
}

function period(parts) {
  const ends = parts.flatMap(({ from, to }) => [from, to]).filter((end) => end != null);
  if (!ends.length) return null;
  ends.sort((a, b) => (a < b ? -1 : 1));
  const [from, to] = [ends[0], ends.at(-1)].map(String);
  const day = (time) => /^\d{4}-\d\d-\d\d/.exec(time)?.[0] ?? time;
  if (day(from) === day(to)) return [" on ", h("span.date", day(from))];
  return [" from ", h("span.date", day(from)), " to ", h("span.date", day(to))];
}

function whatItLearnedFrom(judged, { components }) {
  const [steps, { train_rows: offered, train_rows_used: used, rows }] = [
    Object.values(components),
    judged,
  ];
  const split = steps.find((step) => step.time_split)?.time_split;
  const dates = (name) => split && period(split.splits.filter((part) => part.split === name));
  const tables = Object.keys(steps.find((step) => step.tables)?.tables ?? {});
  const learned = used ?? judged.rows_read;
  const refit = components.RefitTrainer?.rows_out;
  return h(
    "p",
    learned != null && [
      `It learned from ${plural(learned, "row")}`,
      used < offered && `, a sample of ${count(offered)}`,
      dates("train"),
      tables.length > 0 && [
        `, with the related table${tables.length > 1 ? "s" : ""} `,
        listed(tables.map(named)),
      ],
      ". ",
    ],
    rows > 0 && [
      `It was tested on ${plural(rows, split ? "later row" : "other row")}`,
      dates("eval"),
      split ? ". " : ". There is no split by time, so it may do worse on rows of later dates. ",
    ],
    refit > 0 &&
      `It was then trained again on ${plural(refit, "row")}, those of the test included.`,
  );
}

function doubtAbout({ metrics, constant }, weaknesses) {
  const loss = lossOf(metrics);
  if (metrics[loss] >= constant[loss]) return "It is no better than guessing.";
  return (
    weaknesses?.may_be_chance && "It is not clearly better than guessing: its lead could be chance."
  );
}

function againstGuessing(judged, doubt) {
  const { metrics, constant, classes, thresholds, decision } = judged;
  const loss = lossOf(metrics);
  if (!Object.keys(metrics).length) return h("p", "No rows with a label were left to test it on.");
  const pair = (key) => [metrics[key], constant[key]].map(apart([metrics[key], constant[key]], 3));
  const has = (key) => typeof metrics[key] === "number" && typeof constant[key] === "number";
  const saving = (key) => 1 - metrics[key] / constant[key];
  const less = (key, noun) =>
    `${percent(Math.abs(saving(key)))} ${saving(key) < 0 ? "more" : "less"} ${noun}`;
  const isCompared = has(loss) && constant[loss] > 0;
  const top = thresholds?.find(({ flagged }) => flagged >= 0.09 && flagged <= 0.5);
  const guess = classes.length
    ? "gives every row each class's usual share"
    : "gives every row the same number";
  const facts = [
    has("cost") &&
      constant.cost > 0 && [
        h("b", less("cost", "cost")),
        `: ${pair("cost").join(" a row, against ")}.`,
      ],
    classes.length === 2 &&
      "auc" in metrics && [
        [
          "Of two rows, one where ",
          outcomeName(judged),
          " and one where it is not, it ranks the right one higher ",
        ],
        [h("b", percent(metrics.auc)), " of the time (AUC), against 50%."],
      ],
    top?.lift != null && [
      `The top ${percent(top.flagged)} of rows by its score hold `,
      [
        h("b", percent(top.recall)),
        " of those where ",
        outcomeName(judged),
        `, a lift of ${times(top.lift)}.`,
      ],
    ],
    decision &&
      metrics.precision != null && [
        `At its threshold of ${number(decision.threshold, 3)} it finds `,
        [
          h("b", percent(metrics.recall)),
          " of such rows, and ",
          h("b", percent(metrics.precision)),
          " of its flags are right.",
        ],
      ],
    classes.length > 2 &&
      has("accuracy") && [
        "It names the right class for ",
        h("b", percent(metrics.accuracy)),
        ` of rows, against ${percent(constant.accuracy)}.`,
      ],
    loss === "rmse" &&
      has("mae") && [
        "It is off by ",
        h("b", pair("mae")[0]),
        ` on average, against ${pair("mae")[1]}.`,
      ],
    judged.interval &&
      metrics.coverage != null && [
        [
          `Its ${percent(judged.interval)} range holds the true value in `,
          h("b", percent(metrics.coverage)),
        ],
        ` of rows, and is ${number(metrics.width, 3)} wide on average.`,
      ],
  ];
  return [
    isCompared && [
      h("p.figure", less(loss, "error")),
      h(
        "p.note",
        `${metricName(loss)} ${pair(loss).join(", against ")} for a guess that ${guess}.`,
      ),
    ],
    !isCompared && loss && h("p.figure", `${metricName(loss)} ${number(metrics[loss])}`),
    doubt && h("p.lost", h("b", doubt)),
    h(
      "ul",
      facts.filter(Boolean).map((fact) => h("li", fact)),
    ),
  ];
}

function summarySection(judged, { run, model, lineage, weaknesses }, gate) {
  if (!judged) return null;
  const doubt = doubtAbout(judged, weaknesses);
  const card = (kind, title, content) => content && h(`.card.${kind}`, h("h3", title), content);
  return section(
    "Summary",
    h(
      ".card.answer",
      whatIsPredicted(judged, lineage.settings ?? {}),
      whatItLearnedFrom(judged, run),
      gate,
    ),
    h(
      ".answers",
      card("better", "How much better than guessing", againstGuessing(judged, doubt)),
      card("drivers", "What drives it", drivers(judged, model, doubt)),
      card("weak", "Where it is weak", weaknesses && weakSpots(judged, model, weaknesses, doubt)),
    ),
  );
}
