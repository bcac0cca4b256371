// For two classes: what it brings to act on the rows with the highest probabilities.

// The lift of fewer rows than this is mostly noise.
const LEAST_FLAGGED = 0.01;

function decisionRule({ rule }) {
  const { costs } = rule;
  if (costs)
    return `It costs least when a false alarm costs ${number(costs.false_positive)} and a miss ${number(costs.false_negative)}.`;
  const goal = ["precision", "recall"].find((key) => key in rule);
  return goal ? `It was chosen for a ${goal} of ${percent(rule[goal])}.` : "The config states it.";
}

/** Points of [share flagged, lift]: the table's, or else those that follow from the ROC curve. */
function liftPoints({ thresholds, roc, confusion, classes, positive }) {
  if (thresholds?.length) return thresholds.map(({ flagged, lift }) => [flagged, lift]);
  if (!roc || !confusion) return [];
  const rate = sum(confusion[classes.indexOf(positive)]) / sum(confusion.flat());
  return roc
    .map(([wrong, found]) => [rate * found + (1 - rate) * wrong, found])
    .filter(([flagged]) => flagged >= LEAST_FLAGGED)
    .map(([flagged, found]) => [flagged, found / flagged]);
}

const times = (lift) => (lift == null ? "" : `${number(lift, 3)}×`);

function thresholdsSection(judged) {
  const points = judged?.classes.length === 2 ? liftPoints(judged) : [];
  if (!points.length) return null;
  const { thresholds, decision, metrics } = judged;
  const rows = [...(thresholds ?? [])];
  const isChosen = (row) => row.threshold === decision?.threshold;
  if (decision && rows.length && !rows.some(isChosen) && metrics.precision > 0) {
    const { precision, recall } = metrics;
    const lift = precision / rows.at(-1).precision; // The last row flags all.
    rows.push({ threshold: decision.threshold, flagged: recall / lift, precision, recall, lift });
    rows.sort((a, b) => b.threshold - a.threshold);
  }
  const spell = apart(
    rows.map(({ threshold }) => threshold),
    3,
  );
  const row = (at) => [
    [isChosen(at) && badge("in use", "cached"), spell(at.threshold)],
    ...[at.flagged, at.precision, at.recall].map(percent),
    h("b", times(at.lift)),
  ];
  return section(
    "Thresholds",
    h(
      "p.note",
      ["Flag each row whose probability that ", outcomeName(judged), " reaches a threshold. "],
      "Precision is the share of the flagged rows that are right, and recall the share of all such rows that get flagged. ",
      "Lift is how many times as often a flagged row is right as one picked at random.",
    ),
    decision &&
      h("p", `The model decides at ${spell(decision.threshold)}. ${decisionRule(decision)}`),
    h(
      ".pair",
      lineChart(
        "Lift, by the share of rows flagged",
        points.map(([flagged]) => [flagged, percent(flagged)]),
        [
          ["This model", points.map(([, lift]) => lift)],
          ["Picking at random", points.map(() => 1)],
        ],
        {
          spell: times,
          marks: [0, 0.25, 0.5, 0.75, 1].map((at) => [at, percent(at)]),
          dotted: rows.length > 0 ? 1 : 0,
        },
      ),
      rows.length > 0 &&
        h(
          ".card.thresholds",
          table(["#Threshold", "#Flagged", "#Precision", "#Recall", "#Lift"], rows.map(row)),
        ),
    ),
  );
}
