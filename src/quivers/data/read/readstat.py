"""The files of Stata, SPSS and SAS: their value labels, missing codes and dates."""

from __future__ import annotations

import io
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.containers import Column, Table, numbered_rows, to_column
from quivers.data.dates import MOMENT
from quivers.data.labels import show
from quivers.errors import DataError

# By suffix: the package, and pyreadstat's function.
READERS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}

_TRUTHS = ({"yes", "no"}, {"true", "false"})
_DAY = 86_400
# Only its display format says that a number is a time, and pyreadstat knows a few of them and wraps durations at 24:00.
_SPSS_DATE = re.compile(r"[AEJS]?DATE|DATETIME|YMDHMS|WKYR")
_SPSS_DURATION = re.compile(r"[DM]?TIME")
_SAS_DATETIME = re.compile(r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|(B|E|IS)8601(D[NTXZ]|LX)|NLDATM[A-Z]*|[A-Z]{3}DFDT")
_SAS_DURATION = re.compile(r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)")
_SAS_DATE = re.compile(
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|YYWEEK[UVW]"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(B|E|IS)8601DA|NLDATE[A-Z]*|MINGUO|NENGO|PDJUL[GI]|HE?B?DATE"
    r"|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)


def read_variables(content: bytes, file: str, suffix: str) -> Table:
    package, function = READERS[suffix]
    try:
        import pyreadstat
    except ImportError:
        hint = 'Install it, in your clone of Quivers: pip install ".[readstat]"'
        raise DataError(f"{file} is a file of {package}, which takes pyreadstat to read.", hint=hint) from None

    # It is made of 80-byte records and does not say how many rows it has, so nothing else shows that some are lost.
    if suffix == ".xpt" and len(content) % 80:
        raise DataError(f"{file} is damaged: it has been cut short.", hint="Copy or download it again.")

    def read(**options: bool) -> Any:
        reader = getattr(pyreadstat, function)
        return reader(io.BytesIO(content), output_format="dict", disable_datetime_conversion=True, **options)

    try:
        variables, metadata = read()
        # The values come with these codes missing already, but the labels still list them.
        missing = read(metadataonly=True, user_missing=True)[1].missing_ranges if function == "read_sav" else {}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        hint = f"Save it again from {package} in UTF-8, or export it as CSV."
        raise DataError(f"{file} is damaged, or is not a file of {package}: {error}.", hint=hint) from None
    columns = {}
    for name, cells in variables.items():
        labels = {
            code: label
            for code, label in metadata.variable_value_labels.get(name, {}).items()
            if not any(each["lo"] <= code <= each["hi"] for each in missing.get(name, ()))
        }
        if metadata.readstat_variable_types[name] == "string":
            column = to_column(name, [_tidy(cell) or None for cell in cells])
            labels = {_tidy(code): label for code, label in labels.items()}
        else:
            column = _as_shown(to_column(name, cells), package, metadata.original_variable_types[name] or "", file)
            # Stata's `.a` to `.z` are missing.
            labels = {code: label for code, label in labels.items() if not isinstance(code, str)}
        columns[name] = _labelled(column, labels) if labels else column
    return numbered_rows(file, columns, "row")


def _tidy(text: str | None) -> str:
    return unicodedata.normalize("NFC", text or "").strip()


def _labelled(column: Column, labels: dict[Any, str]) -> Column:
    """Labels for only some values, such as 90 for "90 or older", annotate a quantity and do not name categories."""
    codes = [code if code == code else None for code in column.values.tolist()]
    if not set(codes) - {None} <= labels.keys():
        return column
    texts = {code: _tidy(labels[code]) for code in sorted(labels)}
    counts = Counter(texts.values())
    # Two codes are two groups, even under one label.
    names = {
        code: text if text and counts[text] == 1 else f"{text} ({show(code)})".strip() for code, text in texts.items()
    }
    labelled = replace(column, values=np.array([*map(names.get, codes)], dtype=object), ranking=tuple(names.values()))
    # Yes and no are 1 and 0 here as everywhere, though surveys code them 1 and 2.
    if column.values.dtype == object or {name.casefold() for name in names.values()} in _TRUTHS:
        return labelled
    if all(re.fullmatch(r"-?\d*\.?\d+", name) for name in names.values()):
        for code, name in names.items():
            if float(name) != code:
                message = f"`{column.name}` has the label {name} for the code {show(code)}, and either could be meant."
                return replace(labelled, not_numeric=DataError(message, hint="Save the numbers without labels."))
    return replace(labelled, codes={name: code for code, name in names.items()})


def _as_shown(column: Column, package: str, display: str, file: str) -> Column:
    """Dates, periods and durations, from the numbers that stand for them."""
    numbers = column.values.astype(np.float64)
    name = re.sub(r"[\d.]*$", "", display).upper()
    if package == "Stata":
        if re.match("%-?t[Cb]", display):
            message = f"`{column.name}` in {file} has the format {display}, which counts leap seconds or business days."
            return replace(column, fault=DataError(message, hint="Convert it in Stata, with cofC() or dofb()."))
        values = _from_stata(numbers, display)
    elif package == "SPSS":
        values = _from_spss(numbers, name)
    else:
        values = _from_sas(numbers, name)
    return column if values is None else replace(column, values=values)


def _from_stata(numbers: np.ndarray, display: str) -> np.ndarray | None:
    """Stata counts milliseconds, days, weeks, months, quarters or half-years from 1960. A year is itself."""
    if not (parts := re.match(r"%-?(?:t([cdwmqh])|d)(.*)", display)):
        return None
    unit, shown = parts[1] or "d", parts[2]
    if unit == "c":
        return (
            _clock(numbers / 1000)
            if shown and not re.search("[CcYyNnDd]|[Mm]on", shown)
            else _since_1960(numbers / 1000)
        )
    if unit == "d":
        return _since_1960(numbers * _DAY)
    months = np.floor(numbers) // 52 * 12 if unit == "w" else np.floor(numbers) * {"m": 1, "q": 3, "h": 6}[unit]
    starts = np.datetime64("1960-01") + months.astype("timedelta64[M]")
    if unit == "w":
        # Not ISO weeks: each year has 52, and the first starts on 1 January.
        return starts.astype(MOMENT) + (np.floor(numbers) % 52 * 7).astype("timedelta64[D]")
    return _periods(starts, are_quarters=unit == "q")


def _from_spss(seconds: np.ndarray, name: str) -> np.ndarray | None:
    if _SPSS_DURATION.fullmatch(name):
        return seconds / _DAY
    if name not in ("MOYR", "QYR") and not _SPSS_DATE.fullmatch(name):
        return None
    # From the eve of the Gregorian calendar, 1582-10-14.
    moments = _since_1960(seconds - 137_775 * _DAY)
    months = moments.astype("datetime64[M]")
    given = ~np.isnan(seconds)
    starts_period = (months == moments) & (months.astype(np.int64) % (3 if name == "QYR" else 1) == 0)
    return _periods(months, name == "QYR") if name in ("MOYR", "QYR") and starts_period[given].all() else moments


def _from_sas(numbers: np.ndarray, name: str) -> np.ndarray | None:
    if _SAS_DATETIME.fullmatch(name):
        return _since_1960(numbers)
    if _SAS_DURATION.fullmatch(name):
        return _clock(numbers)
    return _since_1960(numbers * _DAY) if _SAS_DATE.fullmatch(name) else None


def _since_1960(seconds: np.ndarray) -> np.ndarray:
    return np.datetime64("1960-01-01", "us") + np.round(seconds * 1e6).astype("timedelta64[us]")


def _clock(seconds: np.ndarray) -> np.ndarray:
    """Durations in days, unless they are so long that they must be moments shown without their date."""
    return _since_1960(seconds) if (seconds > 3650 * _DAY).any() else seconds / _DAY


def _periods(months: np.ndarray, are_quarters: bool) -> np.ndarray:
    texts = [None if text == "NaT" else text for text in np.datetime_as_string(months).tolist()]
    if are_quarters:
        texts = [text and f"{text[:-3]}Q{(int(text[-2:]) + 2) // 3}" for text in texts]
    return np.array(texts, dtype=object)
