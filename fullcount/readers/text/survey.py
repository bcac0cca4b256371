"""The first pass over delimited text: counts rows, finds faults and gathers evidence on types."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fullcount.engine import Receipt, Unit, map_in_order
from fullcount.kernels.numbers import spellings
from fullcount.read_options import ReadOptions
from fullcount.readers.bad_rows import BadRow, UnitSurvey
from fullcount.readers.dataset import Planning
from fullcount.readers.sniff import first_accented_line
from fullcount.readers.streams import RecordTooLarge
from fullcount.readers.text.cells import EVIDENCE_FIELDS, gather_evidence, merge_evidence
from fullcount.readers.text.layout import Layout
from fullcount.readers.text.rows import SortedRecords, null_words, read_tokens, sort_records
from fullcount.readers.text.tokenizer import Tokens, count_lines


@dataclass(frozen=True)
class TextRange(Unit):
    start: int = 0
    end: int = 0
    layout: Layout = field(kw_only=True, compare=False)


@dataclass
class TextSurvey(UnitSurvey):
    """`first_texts` has, by column, the line and text of the first cell that is no number.

    `spanning` is the line of the first row with a quoted line break.
    """

    evidence: np.ndarray = field(kw_only=True)
    first_texts: dict[int, tuple[int, str]] = field(default_factory=dict)
    last_row: bytes = b""
    empty_lines: int = 0
    accented_line: bytes = b""
    spanning: int | None = None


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
    except RecordTooLarge as error:
        cause = f"{error}. Look for a quote that is never closed"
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
    if not (survey.accented_line or tokens.is_ascii):
        survey.accented_line = first_accented_line(tokens.data[: tokens.consumed].data)
    survey.evidence = merge_evidence(survey.evidence, evidence)
    for position in np.flatnonzero(first_texts >= 0).tolist():
        if position not in survey.first_texts:
            record = first_texts[position]
            start, end = tokens.cells[tokens.first_cells[record] + position]
            start = max(start, ~start)
            line = survey.places + count_lines(tokens.data, 0, int(tokens.starts[record]))
            text = tokens.data[start : min(end, start + 80)].tobytes().decode(errors="replace")
            survey.first_texts[position] = line, text
    lines = count_lines(tokens.data, 0, tokens.consumed)
    if survey.spanning is None and (record := _first_spanning(tokens, lines)) >= 0:
        survey.spanning = survey.places + record
    survey.places += lines


def _first_spanning(tokens: Tokens, lines: int) -> int:
    """The first record of several lines, or -1. Those before it are a line each."""
    ended = len(tokens.kinds) - (tokens.data[tokens.consumed - 1] not in b"\r\n")
    if lines <= ended:
        return -1
    numbers = range(len(tokens.kinds) - 1)
    return bisect_left(
        numbers, True, key=lambda n: count_lines(tokens.data, 0, int(tokens.starts[n + 1])) > n + 1
    )
