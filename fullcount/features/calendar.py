"""The parts of a time, by integer arithmetic that NumPy and TensorFlow do alike."""

from typing import Any

MICROSECONDS_A_DAY = 86_400 * 10**6
# Years here start in March, which puts the leap day last. The calendar repeats every 400.
_DAYS_BEFORE_1970, _DAYS_A_CYCLE = 719_468, 146_097


def parts_of(microseconds: Any) -> dict[str, Any]:
    """Monday is weekday 1, as in ISO 8601."""
    days, minutes = microseconds // MICROSECONDS_A_DAY, microseconds // (60 * 10**6) % 1440
    cycle, day = (
        (days + _DAYS_BEFORE_1970) // _DAYS_A_CYCLE,
        (days + _DAYS_BEFORE_1970) % _DAYS_A_CYCLE,
    )
    year = (day - day // 1460 + day // 36_524 - day // (_DAYS_A_CYCLE - 1)) // 365
    since_march = day - (365 * year + year // 4 - year // 100)
    month = (5 * since_march + 2) // 153
    year = 400 * cycle + year + month // 10
    return {
        "year": year,
        "month": (month + 2) % 12 + 1,
        "day": since_march - (153 * month + 2) // 5 + 1,
        "day_of_year": days - days_since_1970(year, 1, 1) + 1,
        "weekday": (days + 3) % 7 + 1,
        "hour": minutes // 60,
        "minute": minutes % 60,
    }


def days_since_1970(year: Any, month: Any, day: Any) -> Any:
    since_march = (month + 9) % 12
    years = year - since_march // 10
    leap_days = years // 4 - years // 100 + years // 400
    return 365 * years + leap_days + (153 * since_march + 2) // 5 + day - 1 - _DAYS_BEFORE_1970
