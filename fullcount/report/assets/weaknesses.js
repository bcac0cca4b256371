// Where the model is weak, in sentences.

function weakness(judged, model, found) {
  const { kind, value, against, slice, group, rows } = found;
  const inGroup = () => [
    h("span.note.name", `${inWords(model, found.feature)}: `),
    groupNames([group])(group),
  ];
  const where = rows && [
    "For ",
    h("b", slice ? sliceName(slice) : inGroup()),
    ` (${plural(rows, "row")}), `,
  ];
  const both = () =>
    `${metricName(lossOf(judged.metrics))} ${[value, against].map(apart([value, against], 3)).join(", against ")}`;
  const way = value > 0 ? "high" : "low";
  const sentences = {
    guessing: () => `it does worse than guessing (${both()}).`,
    loss: () => `its error is ${percent(value / against - 1)} larger than on all rows (${both()}).`,
    bias: () => [
      !where && "Over all rows, ",
      judged.classes.length
        ? `its probabilities are too ${way}, by ${number(100 * Math.abs(value), 2)} percentage points on average.`
        : `it predicts too ${way}, by ${number(Math.abs(value), 3)} on average.`,
    ],
    recall: () => [
      `At ${judged.decision ? "its" : "the default"} threshold it finds only ${percent(value)} of the rows where `,
      [outcomeName(judged), ". A lower threshold finds more, with more false alarms."],
    ],
    class: () => [
      [`It recognises ${percent(value)} of the rows of the class `, named(found.class)],
      `, against ${percent(against)} of the others.`,
    ],
    calibration: () => [
      judged.classes.length > 2
        ? `Where it is about ${percent(against)} sure of a class, it is right`
        : [`Where it gives a probability of about ${percent(against)}, `, outcomeName(judged)],
      ` in ${percent(value)} of rows.`,
    ],
    coverage: () =>
      `Its ${percent(against)} range holds the true value in only ${percent(value)} of rows.`,
  };
  return h("li", where, sentences[kind]());
}

function weakSpots(judged, model, { found, places }, doubt) {
  if (doubt && !found.length) return h("p", `Everywhere. ${doubt}`);
  const searched = places > 0 && `${plural(places, "group")} of the test's rows`;
  if (!found.length)
    return h("p", `No weakness stands out from chance${searched ? ` in ${searched}` : ""}.`);
  const isSampled = found.some(({ group }) => group) && model.on_eval.rows < judged.rows;
  return [
    h(
      "ul",
      found.map((one) => weakness(judged, model, one)),
    ),
    h(
      "p.note",
      `Only what is beyond chance is listed${searched ? `, after a search of ${searched}` : ""}.`,
      isSampled &&
        ` Groups that are not slices come from a sample of ${count(model.on_eval.rows)}.`,
    ),
  ];
}
