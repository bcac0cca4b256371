// The sections about a model: what each column does, and what the Trainer chose and tried.

const HELD_OUT = {
  folds: ({ folds }) => `${folds} folds of the training rows`,
  latest: ({ rows }) => `the latest ${plural(rows, "training row")}`,
  random: ({ rows }) => `${plural(rows, "row")} held out of train`,
};

const inWords = ({ descriptions = {} }, name) =>
  Object.hasOwn(descriptions, name) ? descriptions[name] : name;

function driversSection(model) {
  if (!model?.importances.length) return null;
  const effects = model.effects ?? [];
  const sizes = effects.flatMap(({ groups }) => groups.map(({ effect }) => Math.abs(effect)));
  const gains = model.importances.map(([name, share]) => [
    inWords(model, name),
    [share],
    percent(share),
  ]);
  return section(
    "Drivers",
    h(
      ".card.gains",
      h("h3", "Importance"),
      h("p.note", "Share of the gain of all splits."),
      abridged(gains, 10, "column", rankedBars),
    ),
    effects.length > 0 &&
      h(
        ".effects",
        effects.map((effect) => effectCard(effect, Math.max(...sizes) || 1, model)),
      ),
  );
}

function trainingSection(model) {
  if (!model) return null;
  const facts = [
    model.task && `${model.task} with ${plural(model.trees, "round")} of trees`,
    model.train_rows_used != null && `trained on ${plural(model.train_rows_used, "row")}`,
    model.eval_rows != null && `evaluated on ${count(model.eval_rows)}`,
    model.windows > 1 && `in ${plural(model.windows, "window")}`,
    model.rows_offered != null && `a run_fn was offered ${plural(model.rows_offered, "row")}`,
    model.rows_read != null && `and read ${count(model.rows_read)}`,
  ];
  const rows = model.held_out ? "held-out rows" : "eval rows (a sample, if many)";
  const curves = Object.entries(model.learning_curve ?? {}).map((curve) =>
    learningCurve(...curve, model.curve_step ?? 1, rows),
  );
  return section(
    "Training",
    facts.some(Boolean) && h("p.note.sentence", `${facts.filter(Boolean).join(", ")}.`),
    curves.some(Boolean) && h(".card", h("h3", "Learning curve"), curves),
    model.models && chosenCard(model),
    model.trials && trialsCard(model),
  );
}

/** A row for each model, with its parameters. */
function parameterTable(models, headings, cells) {
  const names = [...new Set(models.flatMap(({ params }) => Object.keys(params)))];
  const row = (model) => [...cells(model), ...names.map((name) => model.params[name])];
  return table([...headings, ...names.map((name) => `#${name}`)], models.map(row));
}

function chosenCard({ models, held_out: held }) {
  const cells = (model) => [percent(model.weight), count(model.rounds), count(model.seeds)];
  return h(
    ".card.chosen",
    h("h3", "Chosen settings"),
    h("p.note", `Judged on ${HELD_OUT[held.how](held)}: ${held.metric} ${number(held.loss, 5)}.`),
    parameterTable(models, ["#Weight", "#Rounds", "#Seeds"], cells),
  );
}

function trialsCard({ trials, default_loss: usual, held_out: held }) {
  const spell = apart([usual, ...trials.map((trial) => trial.loss)], 5);
  const cells = (trial) => [
    count(trials.indexOf(trial) + 1),
    spell(trial.loss),
    trial.pruned ? "pruned" : count(trial.rounds),
  ];
  const draw = (shown) => parameterTable(shown, ["#Trial", `#${held.metric}`, "#Rounds"], cells);
  return h(
    ".card.trials",
    h("h3", "Trials"),
    h("p.note", `The default settings give ${spell(usual)}.`),
    abridged(trials, 10, "trial", draw),
  );
}

function groupNames(groups) {
  const bucketName = bucketNames(groups.map(({ from, to }) => [from, to]));
  return (group) => {
    if ("value" in group) return group.value;
    if ("from" in group) return bucketName([group.from, group.to]);
    return h("em", groups.some((other) => "value" in other) ? "others" : "missing");
  };
}

/** Bars to the right raise the prediction, and bars to the left lower it. */
function effectCard({ column, feature, groups, ...effect }, largest, model) {
  const [groupName, title] = [groupNames(groups), inWords(model, column)];
  const rows = groups.map((group) => [
    h("span.name", { title: plural(group.rows, "row") }, groupName(group)),
    h(
      `span.signed.${group.effect < 0 ? "lower" : "higher"}`,
      bar(seriesClass(group.effect < 0 ? 1 : 0), Math.abs(group.effect) / (2 * largest)),
    ),
    h("span.share", number(group.effect, 2)),
  ]);
  const on =
    "class" in effect
      ? `the log-odds that ${model.label ?? "the label"} is ${className(model, effect.class)}`
      : "the prediction";
  return h(
    ".card.effect",
    h("h3.name", title),
    h("p.note", `Mean effect on ${on}${feature === column ? "" : `, by ${feature}`}.`),
    h(".ranked", rows),
  );
}
