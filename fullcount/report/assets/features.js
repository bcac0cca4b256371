// The list of features. It is drawn a page at a time.

const PAGE = 24;
const FIRST_OF_A_RUN = 8;
const TOP_SHOWN = 6;

const missingShare = (feature, stage) =>
  sum(feature.figures.map((figures) => figures.missing)) / (sum(stage.rows) || 1);

const topShares = (feature, counts) =>
  counts.map((size, at) => (size === null ? null : size / (feature.figures[at].values || 1)));

/** How far another split is from the first: in cumulative share, or in the share of one value. */
function splitGap(feature) {
  const known = (feature.top ?? [])
    .map(([, counts]) => topShares(feature, counts))
    .filter((shares) => !shares.includes(null));
  return (
    feature.gap ??
    Math.max(0, ...known.flatMap((shares) => shares.map((share) => Math.abs(share - shares[0]))))
  );
}

const splitName = (split, at) => h("span.split", h(`i.${seriesClass(at)}`), split);

function figuresTable(feature, stage) {
  const has = (key) => feature.figures.some((figures) => key in figures);
  const shown = ["mean", "std", "min", "median", "max", "unique", "length"].filter(has);
  const places = (figures) => [figures.min, figures.median, figures.max];
  const spell = apart(feature.figures.flatMap(places));
  // Means always differ a little, so they get the digits of the range and no more.
  const ends = feature.figures.flatMap(({ min, max }) => [min, max]);
  const spelled = (key, value) => {
    if (key === "mean") return apart([value, ...ends])(value);
    return key === "unique"
      ? count(value)
      : key === "std" || key === "length"
        ? number(value)
        : spell(value);
  };
  const rows = feature.figures.map((figures, at) => [
    splitName(stage.splits[at], at),
    h(
      figures.missing ? "span.lost" : "span",
      { title: plural(figures.missing, "row") },
      percent(figures.missing / (stage.rows[at] || 1)),
    ),
    ...shown.map((key) => spelled(key, figures[key])),
  ]);
  const headings = shown.map((key) => (key === "length" ? "#mean bytes" : `#${key}`));
  return table(["", "#missing", ...headings], rows);
}

function topBars(feature) {
  const rows = feature.top.slice(0, TOP_SHOWN).map(([value, counts]) => {
    const shares = topShares(feature, counts);
    return [value, shares, percent(shares.find((share) => share !== null))];
  });
  return rankedBars(rows);
}

function featureDetails(feature, stage) {
  const splits = stage.splits.map((split) => `#${split}`);
  const across = (label, spell) => [label, ...feature.figures.map(spell)];
  const has = (key) => feature.figures.some((figures) => figures[key]);
  const counts = [
    across("rows", (_, at) => count(stage.rows[at])),
    across("missing", (figures) => count(figures.missing)),
    across("values", (figures) => count(figures.values)),
    has("lengths") && across("values a row", (figures) => figures.lengths?.join(" to ")),
    has("zeros") && across("zeros", (figures) => count(figures.zeros)),
    has("nan") && across("NaN", (figures) => count(figures.nan)),
    has("infinite") && across("infinite", (figures) => count(figures.infinite ?? 0)),
  ];
  const tables = [table(["count", ...splits], counts.filter(Boolean))];
  const { top } = feature;
  if (feature.histogram) {
    const deciles = feature.figures.find((figures) => figures.deciles)?.deciles ?? [];
    const spell = apart(feature.figures.flatMap((figures) => figures.deciles ?? []));
    const quantiles = deciles.map((_, at) =>
      across(percent((at + 1) / (deciles.length + 1)), (figures) => spell(figures.deciles?.[at])),
    );
    tables.push(table(["quantile", ...splits], quantiles));
    feature.histogram.buckets.forEach((buckets, at) => {
      const bucketName = bucketNames(buckets);
      tables.push(
        table(
          ["bucket", splits[at]],
          buckets.map((bucket) => [bucketName(bucket), count(bucket[2])]),
        ),
      );
    });
  }
  if (top?.length) {
    const spelled = top.map(([value, counts]) => [
      value,
      ...counts.map((n) => (n === null ? "rare" : count(n))),
    ]);
    tables.push(table(["value", ...splits], spelled));
  }
  return h(".tables", tables);
}

function whyNoChart({ ignored, figures }) {
  if (ignored) return "The column is ignored, so its values are not shown.";
  return figures.some((split) => split.unique) ? "No value recurs." : "No values to draw.";
}

function featureCard(feature, stage, findings, importance) {
  const chart = feature.histogram
    ? histogram(feature.histogram, stage.splits, feature.type === "INT")
    : feature.top?.length > 0 && topBars(feature);
  const infinite = sum(feature.figures.map((figures) => figures.infinite ?? 0));
  return h(
    "article.feature",
    h(
      ".about",
      h(
        "h3",
        h("span.name", feature.name),
        badge(feature.type.toLowerCase(), "plain"),
        feature.approximate && badge("approximate", "plain"),
        infinite > 0 && badge(`${count(infinite)} infinite`, "stopped"),
        importance > 0 && badge(`${percent(importance)} of gain`, "cached"),
        [...new Set(findings.map((finding) => finding.kind))].map((kind) => badge(kind, "stopped")),
      ),
      figuresTable(feature, stage),
    ),
    h(".chart", chart || h("p.note", whyNoChart(feature))),
    folded("Details", () => featureDetails(feature, stage)),
  );
}

/** If it `isLast` on the page, the list grows as its end comes into view. */
function featuresSection(stages, findings, importances, isLast) {
  const gains = new Map(importances);
  const byFeature = new Map();
  for (const finding of findings)
    byFeature.set(finding.feature, [...(byFeature.get(finding.feature) ?? []), finding]);
  // Each gives a feature's rank, highest first.
  const orders = {
    "Column order": () => 0,
    Name: null,
    "Most missing": missingShare,
    ...(stages[0].splits.length > 1 && { "Most different between splits": splitGap }),
    ...(gains.size && { "Most important": (feature) => gains.get(feature.name) ?? -1 }),
    ...(byFeature.size && {
      "Most findings": (feature) => byFeature.get(feature.name)?.length ?? 0,
    }),
  };
  const menu = (label, names) =>
    h(
      "select",
      { "aria-label": label, onchange: restart },
      names.map((name) => h("option", name)),
    );
  const search = h("input", {
    type: "search",
    placeholder: "Search features",
    "aria-label": "Search features",
    oninput: restart,
  });
  const stageMenu = menu(
    "Stage",
    stages.map((stage) => stage.name),
  );
  const typeMenu = menu("Type", ["All types", "Numbers", "Text"]);
  const orderMenu = menu("Order", Object.keys(orders));
  const [status, list] = [h("p.note", { role: "status" }), h(".card.features")];
  const more = h("button.more", { onclick: () => drawNext(PAGE) }, "Show more");
  let stage, matches;

  function drawNext(size) {
    const page = matches.slice(list.childElementCount, list.childElementCount + size);
    const findingsOf = (feature) => (stage === stages[0] && byFeature.get(feature.name)) || [];
    list.append(
      ...page.map((feature) =>
        featureCard(feature, stage, findingsOf(feature), gains.get(feature.name)),
      ),
    );
    more.hidden = list.childElementCount >= matches.length;
  }

  function refresh() {
    stage = stages[stageMenu.selectedIndex];
    const plain = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
    const words = plain(search.value).split(/\s+/);
    const kind = (feature) => (["INT", "FLOAT"].includes(feature.type) ? "Numbers" : "Text");
    matches = stage.features.filter(
      (feature) =>
        words.every((word) => plain(feature.name).includes(word)) &&
        ["All types", kind(feature)].includes(typeMenu.value),
    );
    const rank = orders[orderMenu.value];
    const ranks = rank && new Map(matches.map((feature) => [feature, rank(feature, stage)]));
    const byName = new Intl.Collator("en", { numeric: true }).compare;
    matches.sort((a, b) => (rank ? ranks.get(b) - ranks.get(a) : byName(a.name, b.name)));
    const some = matches.length < stage.features.length ? `${count(matches.length)} of ` : "";
    status.replaceChildren(
      some + plural(stage.features.length, "feature"),
      ...stage.splits.map((split, at) =>
        splitName(`${split}: ${plural(stage.rows[at], "row")}`, at),
      ),
    );
    list.replaceChildren();
    drawNext(isLast ? PAGE : FIRST_OF_A_RUN);
  }

  /** The controls stay in view down the list, and a new list is read from its start. */
  function restart() {
    const isPastStart = whole.getBoundingClientRect().top < 0;
    refresh();
    if (isPastStart) whole.scrollIntoView();
  }

  refresh();
  const nearEnd = (entries) => entries.at(-1).isIntersecting && drawNext(PAGE);
  if (isLast) new IntersectionObserver(nearEnd, { rootMargin: "600px" }).observe(more);
  addEventListener("beforeprint", () => drawNext(matches.length));
  const controls = h(".controls", search, stages.length > 1 && stageMenu, typeMenu, orderMenu);
  const whole = section("Features", controls, status, list, more);
  return whole;
}
