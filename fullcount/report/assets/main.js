// Puts the page together from the data that it carries.

function runPage({ run, total, lineage, model, stages, notes }) {
  const started = run?.started && `, started ${run.started.slice(0, 19).replace("T", " ")} UTC`;
  // The verdict then says what the error would.
  const isRefused = run?.status === "stopped" && run.evaluation?.blessed === false;
  return {
    status: run?.status,
    subtitle: [run ? `Run ${run.run_id}` : "Statistics of every row", started],
    alerts: [
      run && verdict(run),
      run?.error && !isRefused && h(`pre.alert.${run.status}`, { role: "alert" }, run.error),
      notes.map((note) => h("p.alert.stopped", note)),
    ],
    tiles: run
      ? runTiles(run, lineage)
      : [
          rowTiles(total.rows_in, dropped(total), lineage.inputs.length),
          tile("Columns", count(stages[0].features.length)),
        ],
    sections: [
      evaluationSection(run?.evaluation),
      run && pipelineSection(run.components),
      run && timeSplitSection(run.components),
      run && tablesSection(run.components, model),
      run && findingsSection(run),
      modelSection(model),
      // Before the features, whose list grows as it is scrolled.
      lineageSection(run ? "Lineage" : "Files", lineage),
      stages.length > 0 && featuresSection(stages, run?.findings ?? [], model?.importances ?? []),
    ],
  };
}

function drawPage(data) {
  const page = (data.backtest ? backtestPage : data.evaluation ? newRowsPage : runPage)(data);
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
        h(
          "nav",
          sections.map((part) => h("a", { href: `#${part.id}` }, part.firstChild.textContent)),
        ),
      ),
      page.alerts,
      h(".tiles", page.tiles),
      sections,
      h(
        "footer.note",
        `Written by fullcount ${data.release}. The page is one file and uses no network.`,
      ),
    ),
  );
}

drawPage(JSON.parse(document.getElementById("data").textContent));
