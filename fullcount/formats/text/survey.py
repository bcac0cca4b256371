"""The first pass over delimited text: counts rows, finds faults and gathers evidence on types."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fullcount.engine import Receipt, Unit, map_in_order
from fullcount.formats import limits
from fullcount.formats.bad_rows import BadRow, UnitSurvey
from fullcount.formats.dataset import Planning
from fullcount.formats.text.cells import EVIDENCE_FIELDS, gather_evidence, merge_evidence
from fullcount.formats.text.layout import Layout
from fullcount.formats.text.numbers import spellings
from fullcount.formats.text.rows import (
    RecordTooLarge,
    SortedRecords,
    null_words,
    read_tokens,
    sort_records,
)
from fullcount.formats.text.tokenizer import Tokens, count_lines
from fullcount.read_options import ReadOptions


@dataclass(frozen=True)
class TextRange(Unit):
    start: int = 0
    end: int = 0
    layout: Layout = field(kw_only=True, compare=False)


@dataclass
class TextSurvey(UnitSurvey):
    """`first_texts` has, by column, the line and text of the first cell that is no number."""

    evidence: np.ndarray = field(kw_only=True)
    first_texts: dict[int, tuple[int, str]] = field(default_factory=dict)
    last_row: bytes = b""
    empty_lines: int = 0
    stray_bytes: int = 0
    wide_characters: int = 0


def survey_range(unit: TextRange, planning: Planning) -> Receipt:
    layout = unit.layout
    survey = TextSurvey(evidence=np.zeros((len(layout.names), EVIDENCE_FIELDS), np.int64))
    survey.places = layout.skipped_lines if unit.start == 0 else 0
    examine = partial(_examine, layout=layout, options=planning.options)
    try:
        for examined in map_in_order(examine, read_tokens(layout, unit.start, unit.end)):
            _add(survey, *examined, planning.quarantine_path(unit))
            if survey.fault:
                break
    except RecordTooLarge:
        cause = f"{limits.RECORD_TOO_LARGE}. Look for a quote that is never closed"
        survey.reject([BadRow(0, cause, fatal=True)], None)
    return survey.receipt(unit)


def _examine(
    tokens: Tokens, layout: Layout, options: ReadOptions
) -> tuple[SortedRecords, np.ndarray, np.ndarray]:
    records = sort_records(tokens, layout, options)
    nulls = spellings(null_words(options))
    return records, *gather_evidence(tokens, records.rows, len(layout.names), nulls)


def _add(
    survey: TextSurvey,
    records: SortedRecords,
    evidence: np.ndarray,
    first_texts: np.ndarray,
    spill: Path | None,
) -> None:
    tokens = records.tokens
    survey.reject(records.bad_rows(), spill)
    rows = records.rows
    survey.rows += len(rows)
    survey.last_row = tokens.raw(rows[-1])[:80] if len(rows) else survey.last_row
    survey.dropped.update(records.dropped)
    survey.empty_lines += records.empty_lines
    survey.stray_bytes += records.stray_bytes
    survey.wide_characters += records.wide_characters
    survey.evidence = merge_evidence(survey.evidence, evidence)
    for position in np.flatnonzero(first_texts >= 0).tolist():
        if position not in survey.first_texts:
            record = first_texts[position]
            start, end = tokens.cells[tokens.first_cells[record] + position]
            start = max(start, ~start)
            line = survey.places + count_lines(tokens.data, 0, int(tokens.starts[record]))
            text = tokens.data[start : min(end, start + 80)].tobytes().decode(errors="replace")
            survey.first_texts[position] = line, text
    survey.places += count_lines(tokens.data, 0, tokens.consumed)
