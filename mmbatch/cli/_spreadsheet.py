"""Names in a CSV file that a spreadsheet must not take for anything but text."""

import re

_MONTH = (
    'jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?'
    '|nov(ember)?|dec(ember)?'
)
_NOT_TEXT = re.compile(
    r"\s*[-=+@'#].*|[\t\r\n].*"  # Formulas, errors, and the mark of text itself.
    r'|\s*(true|false)\s*'
    rf'|(?=.*\d)([-+\d\s.,:/%$€£()e]|[ap]m|{_MONTH})+',  # Numbers and dates.
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_IT_IS = re.compile(r'0|[1-9]\d{0,10}')


def as_text(name: str) -> str:
    """``name``, after an apostrophe if it would be run or changed."""
    # A file's name may hold bytes that are not UTF-8.
    name = name.encode('utf-8', 'backslashreplace').decode('utf-8')
    return f"'{name}" if _NOT_TEXT.fullmatch(name) and not _SHOWN_AS_IT_IS.fullmatch(name) else name
