// Bars, histograms and the learning curve.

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

const bucketName = ([low, high]) =>
  low === high ? number(low, 6) : `${number(low, 6)} to ${number(high, 6)}`;

/** The first split as bars and the others as lines. A bucket's area is its share of the values. */
function histogram({ buckets, range, show }, splits, whole) {
  // Halved, so that the widest range of doubles does not overflow. An integer is one wide.
  const span = show[1] / 2 - show[0] / 2 + whole / 2;
  const x = (value) => (100 * (value / 2 - show[0] / 2)) / span;
  const shapes = buckets.map((splitBuckets, split) => {
    const total = sum(splitBuckets.map(([, , size]) => size));
    let reached = 0;
    const drawn = splitBuckets.map((bucket) => {
      const [from, to] = show[0] === show[1] ? [40, 60] : [x(bucket[0]), x(bucket[1] + whole)];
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
    shapes.map((shape, at) => at > 0 && svg(`polyline.${seriesClass(at)}`, { points: steps(shape) })),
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
  const end = (at, word) =>
    h(
      "span",
      number(whole ? Math.round(show[at]) : show[at]),
      show[at] !== range[at] && ` (${word} ${number(range[at])})`,
    );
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

/** A metric on `rows` after every `step` rounds, drawn at the width that it gets. */
function learningCurve(metric, values, step, rows) {
  const last = values.length * step;
  const points = values
    .map((value, at) => [(at + 1) * step, value])
    .filter(([, v]) => typeof v === "number");
  if (!points.length) return null;
  const [height, left, right, top, bottom] = [250, 56, 14, 10, 26];
  const sorted = points.map(([, value]) => value).sort((a, b) => a - b);
  const levels = ticks(sorted[0], sorted.at(-1), 5);
  const y = (value) =>
    top + ((height - top - bottom) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const box = h(".curve");
  const reading = h("p.note");

  function draw(width) {
    const x = (round) => left + ((width - left - right) * round) / last;
    const dot = svg("circle", { r: 4 });
    const show = ([round, value]) => {
      filled(dot, [], [{ cx: x(round), cy: y(value) }]);
      reading.textContent = `${metric} ${number(value)} after round ${count(round)}, on ${rows}.`;
    };
    const follow = (event) => {
      const away = ([round]) => Math.abs(x(round) - event.offsetX);
      show(points.reduce((best, point) => (away(point) < away(best) ? point : best)));
    };
    const rounds = ticks(0, last, 5, 1).filter((round) => round <= last);
    show(points.at(-1));
    return svg(
      "svg",
      { width, height, role: "img", "aria-label": `${metric} by round` },
      { onpointermove: follow, onpointerleave: () => show(points.at(-1)) },
      levels.map((level) => [
        svg("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
        svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, number(level, 5)),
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
