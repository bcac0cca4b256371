// What drives the model: its leading columns, and which way each moves the prediction.

const DRIVERS = 5;
// An effect's group with fewer rows may be highest or lowest by chance.
const FEWEST_GROUP_ROWS = 20;
// Trees give a column of noise an effect too, but one far smaller than the leading column's.
const LEAST_SWING = 0.25;

/** An effect's groups that have a name and enough rows, from the one that raises it most. */
function rankedGroups(judged, { groups, class: name }) {
  const isText = groups.some((group) => "value" in group);
  const sign = judged.classes.length === 2 && name !== judged.positive ? -1 : 1;
  return groups
    .filter((group) => group.rows >= FEWEST_GROUP_ROWS && (!isText || "value" in group))
    .sort((a, b) => sign * (b.effect - a.effect));
}

/** Where a column raises and lowers the prediction most. */
function direction(judged, effect, effects) {
  const swing = (one) => {
    const groups = rankedGroups(judged, one);
    return groups.length && Math.abs(groups[0].effect - groups.at(-1).effect);
  };
  if (!effect?.is_readable || swing(effect) <= LEAST_SWING * Math.max(...effects.map(swing)))
    return null;
  const ranked = rankedGroups(judged, effect);
  const ends = [ranked[0], ranked.at(-1)];
  const by =
    effect.feature !== effect.column && `${effect.feature.replace(`${effect.column}_`, "")} `;
  const at = (group) =>
    "value" in group || "from" in group
      ? ["at ", h("span.name", by, groupNames(ends)(group))]
      : "when missing";
  const [high, low] = judged.classes.length ? ["likeliest", "least likely"] : ["highest", "lowest"];
  const subject = judged.classes.length > 2 && [h("span.name", String(effect.class)), " is "];
  return h(
    subject ? "p.note" : "p.note.sentence",
    subject,
    `${high} `,
    at(ends[0]),
    `, ${low} `,
    at(ends[1]),
    ".",
  );
}

function drivers(judged, model, doubt) {
  const leading = (model?.importances ?? []).filter(([, share]) => share > 0).slice(0, DRIVERS);
  if (!leading.length) return null;
  const driver = ([name, share]) =>
    h(
      "li",
      h(".heading", named(inWords(model, name)), h("span.share", percent(share))),
      bar("series0", share / leading[0][1]),
      !doubt &&
        direction(
          judged,
          model.effects?.find(({ column }) => column === name),
          model.effects,
        ),
    );
  return [
    h("ol", leading.map(driver)),
    h(
      "p.note",
      "Each input's share of what the model learned. It shows association, and not cause.",
    ),
  ];
}
