// Bars, histograms and lines.

const bar = (kind, size) => h(`i.${kind}`, { "--size": size || 0 });

/** Rows of [label, a share for each series or null, text]. */
function rankedBars(rows) {
  const largest = rows.reduce((most, [, shares]) => Math.max(most, ...shares), 0);
  return h(
    ".ranked",
    rows.map(([label, shares, text]) => [
      h("span.name", { title: label }, label === "" ? h("em", "empty") : label),
      h(
        "span.bars",
        shares.map((share, at) => bar(seriesClass(at), share / largest)),
      ),
      h("span.share", text),
    ]),
  );
}

/** Names buckets, with the digits that tell all their ends apart. */
function bucketNames(buckets) {
  const spell = apart(buckets.flatMap(([low, high]) => [low, high]));
  return (bucket) => range(bucket, spell);
}

/** The first split as bars and the others as lines. A bucket's area is its share of the values. */
function histogram({ buckets, range: whole, show }, splits, isInteger) {
  // Halved, so that the widest range of doubles does not overflow. An integer is one wide.
  const span = show[1] / 2 - show[0] / 2 + isInteger / 2;
  const x = (value) => (100 * (value / 2 - show[0] / 2)) / span;
  const shapes = buckets.map((splitBuckets, split) => {
    const total = sum(splitBuckets.map(([, , size]) => size));
    const bucketName = bucketNames(splitBuckets);
    let reached = 0;
    const drawn = splitBuckets.map((bucket) => {
      const [from, to] = show[0] === show[1] ? [40, 60] : [x(bucket[0]), x(bucket[1] + isInteger)];
      const width = to - from || 2; // Copies of one float have no width of their own.
      const share = bucket[2] / total;
      const title = `${splits[split]}, ${bucketName(bucket)}: ${count(bucket[2])} (${percent(share)})`;
      const left = Math.max(from, reached);
      reached = Math.max(left, Math.min(from + width, 100));
      return { left, right: reached, density: share / width, title };
    });
    return drawn.filter(({ left, right }) => left < right);
  });
  const tallest = Math.max(...shapes.flat().map(({ density }) => density)) || 1;
  const y = (density) => (density > 0 ? Math.min(99, 100 - (97 * density) / tallest) : 100);
  const rect = (kind, { left, right }, top, title) =>
    svg(
      `rect.${kind}`,
      { x: left, width: right - left, y: top, height: 100 - top },
      title && svg("title", title),
    );
  const steps = (shape) =>
    shape.map((s) => `${s.left},${y(s.density)} ${s.right},${y(s.density)}`).join(" ");
  const titles = ({ left, right }) =>
    shapes.flatMap((shape) =>
      shape.filter((s) => s.left <= (left + right) / 2 && (left + right) / 2 < s.right),
    );
  const chart = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" },
    shapes[0].map((shape) => rect("bar", shape, y(shape.density))),
    shapes.map(
      (shape, at) => at > 0 && svg(`polyline.${seriesClass(at)}`, { points: steps(shape) }),
    ),
    shapes[0].map((shape) =>
      rect(
        "hover",
        shape,
        0,
        titles(shape)
          .map((s) => s.title)
          .join("\n"),
      ),
    ),
  );
  const ends = isInteger ? show.map(Math.round) : show;
  const spell = apart([...ends, ...whole]);
  const end = (at, word) =>
    h("span", spell(ends[at]), show[at] !== whole[at] && ` (${word} ${spell(whole[at])})`);
  const axis = [end(0, "min"), show[0] < show[1] && end(1, "max")];
  return h(".histogram", chart, h(".axis", axis));
}

/** Round values that cover a range, about `target` of them. */
function ticks(low, high, target, least = 0) {
  const rough = Math.max((high - low) / target || Math.abs(high) / 10 || 1, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const steps = Math.max(1, Math.ceil(high / step) - first);
  return Array.from({ length: steps + 1 }, (_, at) => (first + at) * step);
}

/** The pixels that the longest of an axis's labels needs. */
const roomFor = (labels) => 14 + 7 * Math.max(...labels.map((label) => label.length));

/** A metric on `rows` after every `step` rounds, drawn at the width that it gets. */
function learningCurve(metric, values, step, rows) {
  const last = values.length * step;
  const points = values
    .map((value, at) => [(at + 1) * step, value])
    .filter(([, v]) => typeof v === "number");
  if (!points.length) return null;
  const [height, right, top, bottom] = [250, 14, 10, 26];
  const sorted = points.map(([, value]) => value).sort((a, b) => a - b);
  const levels = ticks(sorted[0], sorted.at(-1), 5);
  const [spell, spellPoint] = [apart(levels), apart([sorted[0], sorted.at(-1)])];
  const left = roomFor(levels.map(spell));
  const y = (value) =>
    top + ((height - top - bottom) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const box = h(".curve");
  const reading = h("p.note");

  function draw(width) {
    const x = (round) => left + ((width - left - right) * round) / last;
    const dot = svg("circle", { r: 4 });
    const show = ([round, value]) => {
      filled(dot, [], [{ cx: x(round), cy: y(value) }]);
      reading.textContent = `${metric} ${spellPoint(value)} after round ${count(round)}, on ${rows}.`;
    };
    const follow = (event) => {
      const away = ([round]) => Math.abs(x(round) - event.offsetX);
      show(points.reduce((best, point) => (away(point) < away(best) ? point : best)));
    };
    const rounds = ticks(0, last, 5, 1).filter((round) => round <= last);
    show(points.at(-1));
    return svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${metric} by round` },
      { onpointermove: follow, onpointerleave: () => show(points.at(-1)) },
      levels.map((level) => [
        svg("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
        svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, spell(level)),
      ]),
      rounds.map((at) =>
        svg("text", { x: x(at), y: height - 6, "text-anchor": "middle" }, count(at)),
      ),
      svg("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
      dot,
    );
  }

  new ResizeObserver(() => box.replaceChildren(draw(box.clientWidth))).observe(box);
  return [reading, box];
}

/**
 * `labels` are [place, text], and `series` are [name, a value or null for each label]. The axis has
 * the `marks` that there is room for. The first `dotted` series show their points.
 */
function lineChart(title, labels, series, { spell, marks = labels, dotted = series.length } = {}) {
  const known = series.flatMap(([, values]) => values).filter((value) => typeof value === "number");
  if (!known.length) return null;
  const [right, top, bottom] = [14, 10, 26];
  const levels = ticks(Math.min(...known), Math.max(...known), 5);
  const [spellLevel, spellPoint] = [spell ?? apart(levels), spell ?? apart(known)];
  const left = roomFor(levels.map(spellLevel));
  const box = h(".curve");

  function draw(width, height) {
    const y = (value) =>
      top + ((height - top - bottom) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
    const [first, last] = [marks[0][0], marks.at(-1)[0]];
    const inset = 3.5 * marks[0][1].length;
    const across = (place) =>
      left + inset + ((width - left - right - 2 * inset) * (place - first)) / (last - first || 1);
    const x = (at) => across(labels[at][0]);
    let reached = -Infinity;
    const hasRoom = ([place, text]) =>
      across(place) >= reached && (reached = across(place) + 8 * text.length + 12);
    const line = ([name, values], index) => {
      const points = values
        .map((value, at) => [at, value])
        .filter(([, v]) => typeof v === "number");
      const dot = ([at, value]) =>
        svg(
          "circle",
          { cx: x(at), cy: y(value), r: 3 },
          svg("title", `${name}, ${labels[at][1]}: ${spellPoint(value)}`),
        );
      return svg(
        `g.${seriesClass(index)}`,
        svg("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
        index < dotted && points.length <= 100 && points.map(dot),
      );
    };
    return svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
      levels.map((level) => [
        svg("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
        svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, spellLevel(level)),
      ]),
      marks
        .filter(hasRoom)
        .map(([place, text]) =>
          svg("text", { x: across(place), y: height - 6, "text-anchor": "middle" }, text),
        ),
      series.map(line).reverse(),
    );
  }

  new ResizeObserver(() => box.replaceChildren(draw(box.clientWidth, box.clientHeight))).observe(
    box,
  );
  const key = series.map(([name], at) => h("span.split", h(`i.${seriesClass(at)}`), name));
  return h(".card.lines", h("h3", title), box, h("p.note.key", key));
}
