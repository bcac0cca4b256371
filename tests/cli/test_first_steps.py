"""init, check, run, report and predict on an awkward table, with no edits in between."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from fullcount.cli import main


def test_a_text_label_and_accented_names_work_as_they_are(tmp_path, monkeypatch, capsys):
    random, rows = np.random.default_rng(0), 900
    price = random.uniform(0, 100, rows).round(2)
    town = random.choice(["Besançon", "Orléans", "Saint Étienne"], rows)
    verdict = np.where(town == "Orléans", "à revoir", np.where(price > 50, "refusé", "très bien"))
    frame = pd.DataFrame(
        {
            "N° de dossier": [f"D-{row}" for row in range(rows)],
            "prix (€)": price,
            "ville d'été": town,
            "âge: années": np.where(random.random(rows) < 0.1, None, random.integers(18, 90, rows)),
            "décision finale": np.where(np.arange(rows) < 20, None, verdict),
        }
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("mes données.csv", index=False)
    frame.drop(columns="décision finale").to_csv("à prédire.csv", index=False)

    def command(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    command("init", "mes données.csv", "--label", "décision finale", "--dir", "mon projet")
    config = "mon projet/pipeline.yaml"
    command("check", config)
    assert main(["report", config]) == 2
    summary = json.loads(command("run", config, "--json"))
    assert summary["components"]["Trainer"]["rows_dropped"] == {"missing_label": 20}

    page = Path(summary["report"])
    written = page.read_text()
    page.unlink()
    assert command("report", config).strip() == str(page)
    assert page.read_text() == written
    command("report", config, "--run", summary["run_id"], "--to", "copie.html")
    assert Path("copie.html").read_text() == written
    assert '"importances":[["' in written
    assert json.dumps("ville d'été") in written

    command("predict", config, "à prédire.csv", "--to", "out.csv", "--keep", "N° de dossier")
    predicted = pd.read_csv("out.csv")
    assert list(predicted["N° de dossier"]) == list(frame["N° de dossier"])
    assert (predicted["prediction"] == verdict).mean() > 0.97
