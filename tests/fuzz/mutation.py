"""Small random changes to a program's text and to its data."""

import functools
import re
import textwrap

import gallery
import numpy as np

from quivers.distributions import FAMILIES
from quivers.dsl import loads, options
from quivers.dsl.expressions import FUNCTIONS
from quivers.syntax.highlight import KEYWORDS

from support.programs import source
from support.textbook import MODELS
from support.truth import ROOT

NUMBERS = ["0", "1", "2", "3", "0.5", "-1", "9", "17", "1e-300", "1e300", "1e999", "1000000000", "4294967296"]
OPERATORS = ["+", "-", "*", "/", "**", "%", "@", "<", ">=", "==", " and ", " or ", " then "]
WRAPPINGS = [
    *("{1}", "{1}", "{1}", "{0}'", "{0}[{1}]", "{0}[0]", "{0}[{1}, 0]", "prev({0})", "prev({0}, 2)", "[{0}, {1}]"),
    *("({0} {2} {1})", "({0} {2} {1})", "({0} {2} {3})", "{4}({0})", "{4}({0})", "{4}({0}, {1})", "(-{0})", "{3}"),
    *("where({1}, {0}, {3})", "(not {0})", "({0}, {1})", "{0}[1:]", "{0}[:{3}]", "prev({0}, {1}, 0)", '{0}["{1}"]'),
]
OPTIONS = [name if kind.is_flag else f"{name}={kind.only or '{}'}" for name, kind in options.OPTIONS.items()]
OPTIONS += ["discrete", "requires={}"]
CHARACTERS = "()[],:='#\t\n \r\0\x0c\x1b\xa0\ufeff\u2028\ud800é٣_.-<>{}\\\"%@"


def pick(random, items):
    return items[random.integers(len(items))]


@functools.cache
def corpus():
    """The gallery, the textbook models and the programs in the docs, each with data."""
    found = [(source(text), data) for text, data, _ in MODELS.values()]
    for name, simulate in gallery.GALLERY.items():
        scale = 1 if name == "schools" else 0.15
        found.append((gallery.source(name, scale), simulate(np.random.default_rng(0), scale)[0]))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for block in re.findall(r"^ *```qvr\n(.*?)^ *```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
            if "program" in block:
                found.append((textwrap.dedent(block), _guessed_data(textwrap.dedent(block))))
    return found


def _guessed_data(text):
    """Zeros and ones suit most families, and every index."""
    program, data = loads(text), {}
    survey = program[list(program)[-1]].survey
    for name, need in survey.needs.items():
        objects = (survey.objects.get(axis.rstrip("'")) for axis in need.axes or need.expected[:1])
        shape = [(known and known.size) or 6 for known in objects]
        data |= dict.fromkeys(need.columns, np.arange(6) % 2) or {name: np.resize([0, 1, 1], shape)}
    return data


def mutated_text(random, text):
    change = pick(random, [_change_word] * 8 + [_change_line, _change_line, _change_character])
    return change(random, re.sub("#.*", "", text))


def _change_word(random, text):
    names = re.findall(r"\b[^\W\d]\w*\b(?!\()", text) or ["x"]
    names = [name for name in names if name not in (*KEYWORDS, "FinSet", "Unit", "then")] or names
    words = list(re.finditer(r"\w+(?:\.\d+)?\(?|(?<= )(?:\*\*|[-+*/@<>])(?= )", text))
    on_right = [word for word in words if re.search("<-|=", text[text.rfind("\n", 0, word.start()) + 1 : word.start()])]
    if not words:
        return text
    word = pick(random, on_right if on_right and random.random() < 0.85 else words)
    if word[0].endswith("("):
        new = pick(random, list(FAMILIES) if word[0][0].isupper() else FUNCTIONS) + "("
    elif word[0] in KEYWORDS or word[0] in OPERATORS:
        new = pick(random, KEYWORDS if word[0] in KEYWORDS else OPERATORS)
    elif word[0][0].isdigit() and random.random() < 0.5:
        new = pick(random, NUMBERS)
    else:
        parts = (pick(random, items) for items in (names, OPERATORS, NUMBERS, FUNCTIONS))
        new = pick(random, WRAPPINGS).format(word[0], *parts)
    return text[: word.start()] + new + text[word.end() :]


def _change_line(random, text):
    lines = text.split("\n")
    at, other = random.integers(len(lines), size=2)
    line, option = lines[at], pick(random, OPTIONS).format(pick(random, re.findall(r"\w+", text) or ["x"]))
    with_option = [f"{line} [{option}]"]
    lines[at : at + 1] = pick(
        random, [[], [line, line], [lines[other], line], ["    " + line], [line[4:]], with_option, with_option]
    )
    return "\n".join(lines)


def _change_character(random, text):
    at = random.integers(len(text) + 1)
    return text[:at] + pick(random, ["", *CHARACTERS]) + text[at + pick(random, [0, 1, 1, 5, len(text)]) :]


def mutated_data(random, data):
    if not data:
        return data
    key = pick(random, list(data))
    x = np.array(data[key])
    if x.dtype.kind not in "biuf":
        return {name: value for name, value in data.items() if name != key}
    x, rows = x.astype(float), np.atleast_1d(x)
    spoilt = np.where(random.random(x.shape) < 0.3, pick(random, [np.nan, np.nan, np.inf, -1, 0, 0.5, 1e9, 1e300]), x)
    with np.errstate(all="ignore"):
        changes = [
            *(spoilt, spoilt, spoilt, x * np.nan, x * 0, x + 1, x * 1e3, x * 1e-9, x + 1e6, x.astype(np.float32)),
            *(rows[:0], rows[:1], rows[1:], rows[::-1], x.T, x[..., None], x[None], x.tolist(), np.asfortranarray(x)),
            *(np.repeat(rows, 2, 0)[::2], x.astype(str), x > 0, None, "text", [[1], [1, 2]], x + 1j, {"a": 1}),
        ]
    if random.random() < 0.15:  # Every column gets another length at once.
        length = pick(random, [0, 1, 2, 9, 65])
        same = [name for name, value in data.items() if np.shape(value)[:1] == rows.shape[:1]]
        return data | {name: np.resize(data[name], (length, *np.shape(data[name])[1:])) for name in same}
    return data | {key: pick(random, changes)}
