// The DAG. Steps that pass rows on share the first lane, and rows flow along the wide edges.

const writesExamples = (step) =>
  Object.keys(step.artifacts ?? {}).some((key) => /examples$/.test(key));

/** Each step's depth and lane, its parents, and all that it depends on. */
function placeSteps(components) {
  const places = new Map();
  const taken = new Set();
  function place(name) {
    if (places.has(name)) return places.get(name);
    const step = components[name];
    const parents = (step.upstream ?? []).filter((other) => other in components).map(place);
    const depth = Math.max(0, ...parents.map((parent) => parent.depth + 1));
    const isMain = !parents.length || writesExamples(step) || /^(Refit)?(Transform|Trainer|Evaluator|Pusher)/.test(name);
    let lane = isMain ? 0 : 1;
    while (taken.has(`${depth} ${lane}`)) lane += 1;
    taken.add(`${depth} ${lane}`);
    const ancestors = new Set(parents.flatMap((parent) => [parent, ...parent.ancestors]));
    return places.set(name, { name, step, parents, ancestors, depth, lane }).get(name);
  }
  return Object.keys(components).map(place);
}

function stepCard({ name, step, depth, lane }) {
  const state = step.cached ? "cached" : step.state;
  return h(
    `.step.${state}`,
    { "--depth": depth + 1, "--lane": lane + 1 },
    h("b", name),
    h(".note", state === "complete" ? duration(step.seconds) : state),
    step.rows_out != null && h(".rows", plural(step.rows_out, "row")),
    reasons(step).map((reason) => h(".lost", `−${reason}`)),
  );
}

/** From the side of one card to the facing side of the next, across the page or down it. */
function edgePath(from, to, isDown) {
  const side = (card, end) =>
    isDown
      ? [card.offsetLeft + card.offsetWidth / 2, card.offsetTop + end * card.offsetHeight]
      : [card.offsetLeft + end * card.offsetWidth, card.offsetTop + card.offsetHeight / 2];
  const [[x1, y1], [x2, y2]] = [side(from, 1), side(to, 0)];
  const [x, y] = [(x1 + x2) / 2, (y1 + y2) / 2];
  const bends = isDown ? `${x1},${y} ${x2},${y}` : `${x},${y1} ${x},${y2}`;
  return `M${x1},${y1} C${bends} ${x2},${y2}`;
}

function flowDiagram(components) {
  const places = placeSteps(components);
  const most = Math.max(1, ...places.map(({ step }) => step.rows_in ?? 0));
  const cards = new Map(places.map((place) => [place, stepCard(place)]));
  const edges = svg("svg", { "aria-hidden": true });
  const box = h(".flow", edges, [...cards.values()]);

  function edge(parent, child) {
    const rows = writesExamples(parent.step) && child.step.rows_in;
    // An edge that carries no rows is drawn only if no longer path implies it.
    if (!rows && child.parents.some((other) => other.ancestors.has(parent))) return null;
    const isDown = getComputedStyle(box).getPropertyValue("--down").trim() === "1";
    const d = edgePath(cards.get(parent), cards.get(child), isDown);
    return rows
      ? svg("path.rows", { d, "stroke-width": 2 + (16 * rows) / most })
      : svg("path", { d });
  }

  const draw = () => places.flatMap((child) => child.parents.map((parent) => edge(parent, child)));
  new ResizeObserver(() => edges.replaceChildren(...draw().filter(Boolean))).observe(box);
  return h(".card.scrolls", box);
}
