// Puts the page together from the data that it carries.

function runPage(data) {
  const { run, model, lineage, stages, notes } = data;
  const started = run.started && `, started ${run.started.slice(0, 19).replace("T", " ")} UTC`;
  const judged = judgement(data);
  const isRejected = run.evaluation?.blessed === false;
  const cautions = [...new Set([...(run.leaks ?? []), ...(run.evaluation?.notes ?? []), ...notes])];
  return {
    status: run.status,
    subtitle: [`Run ${run.run_id}`, started],
    alerts: [
      // The verdict then says what the error would.
      !(isRejected && run.status === "stopped") && ending(run, judged !== null),
      isRejected && verdict(run),
      cautions.map((note) => h("p.alert.stopped", note)),
    ],
    sections: [
      summarySection(judged, data, !isRejected && verdict(run)),
      thresholdsSection(judged),
      evaluationSection(run.evaluation, lineage.settings?.Evaluator?.gate, model) ??
        trainerMetricsSection(judged),
      driversSection(model),
      findingsSection(run),
      stages.length > 0 &&
        featuresSection(stages, run.findings ?? [], model?.importances ?? [], false),
      timeSplitSection(run.components),
      tablesSection(run.components, model),
      trainingSection(model),
      pipelineSection(run, lineage),
      lineageSection("Lineage", lineage),
    ],
  };
}

function statisticsPage({ total, lineage, stages }) {
  return {
    subtitle: "Statistics of every row",
    tiles: [
      rowTiles(total.rows_in, [total], lineage.inputs.length),
      tile("Columns", count(stages[0].features.length)),
    ],
    sections: [lineageSection("Files", lineage), featuresSection(stages, [], [], true)],
  };
}

/** In a frame's `srcdoc`, a link to an id would load the page around the frame. */
function linkTo(part) {
  const onclick = (event) => {
    event.preventDefault();
    part.scrollIntoView();
    part.focus({ preventScroll: true });
  };
  return h("a", { href: `#${part.id}`, onclick }, part.firstChild.textContent);
}

function drawPage(data) {
  const pages = {
    run: runPage,
    backtest: backtestPage,
    evaluation: newRowsPage,
    total: statisticsPage,
  };
  const page = pages[Object.keys(pages).find((key) => key in data)](data);
  const sections = page.sections.filter(Boolean);
  document.body.append(
    h(
      "main",
      h(
        "header",
        h(
          "div",
          h("h1", h("span.name", data.title), page.status && badge(page.status)),
          h("p.note", page.subtitle),
        ),
        h("nav", sections.map(linkTo)),
      ),
      page.alerts,
      page.tiles && h(".tiles", page.tiles),
      sections,
      h(
        "footer.note",
        `Written by fullcount ${data.release}. The page is one file and uses no network.`,
      ),
    ),
  );
}

drawPage(JSON.parse(document.getElementById("data").textContent));
