"""Our search for spans, against stock ExampleGen's."""

import pytest
from tfx.components.example_gen import utils
from tfx.proto import example_gen_pb2, range_config_pb2

from fullcount import InputError
from fullcount.pipeline.spans import find_span

FILES = [
    *("span1/v1/a", "span2/v1/a", "span2/v10/a", "span2/v9/a", "span10/v2/a", "span10/v3/a"),
    *("day-007/a.csv", "day-012/a.csv", "2024-02-29/a", "2025-01-02/a", "d.2025.01.02/3/a"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    for name in FILES:
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("x")
    return str(folder)


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("span{SPAN}/v1/*", None),
        ("span{SPAN}/v{VERSION}/*", None),
        ("span{SPAN}/v{VERSION}/*", 2),
        ("day-{SPAN:3}/*.csv", None),
        ("day-{SPAN:3}/*.csv", 7),
        ("{YYYY}-{MM}-{DD}/*", None),
        ("{YYYY}-{MM}-{DD}/*", 19782),
        ("d.{YYYY}.{MM}.{DD}/{VERSION}/*", None),
    ],
)
def test_the_span_and_its_pattern_are_stocks(base, pattern, wanted):
    splits = [example_gen_pb2.Input.Split(name="all", pattern=pattern)]
    bounds = {"start_span_number": wanted, "end_span_number": wanted}
    chosen = None if wanted is None else range_config_pb2.RangeConfig(static_range=bounds)
    _, span, version = utils.calculate_splits_fingerprint_span_and_version(base, splits, chosen)
    assert find_span(base, {"all": pattern}, wanted) == ({"all": splits[0].pattern}, span, version)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"a": "span{SPAN}/v1/*", "b": "day-{SPAN}/*"}, "the splits end at different spans"),
        ({"a": "{YYYY}-{MM}-02/*"}, "each pattern needs one"),
        ({"a": "week{SPAN}/*"}, "no data files found"),
        ({"a": "d{SPAN}/*"}, "has no number or date"),
    ],
)
def test_patterns_that_name_no_one_span_are_refused(base, patterns, message):
    with pytest.raises(InputError, match=message):
        find_span(base, patterns, None)
