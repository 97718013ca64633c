"""The rows of a workbook's sheet, as a spreadsheet would save them in CSV."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxbreg.config import InputError
from jaxbreg.data.frames.table import check_size
from jaxbreg.extras import require
from jaxbreg.tables.files.messages import note
from jaxbreg.tables.files.opening import check_bytes
from jaxbreg.tables.files.options import Reading, meant
from jaxbreg.tables.files.splitting import as_text

LONGER = 10  # times the rows of any other sheet, for one to be the data and the others its notes
# Programs that write formulas do not compute them, and calamine gives such a cell as empty.
NO_RESULT = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def sheet_rows(file: IO[bytes], reading: Reading, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's number in the sheet, and its cells."""
    calamine = require("python_calamine", "Reading workbooks", "python-calamine")
    try:
        with zipfile.ZipFile(file) as archive:
            check_bytes(sum(part.file_size for part in archive.infolist()), f"{name}, unpacked,")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
            file.seek(0)
            book = calamine.CalamineWorkbook.from_filelike(file)
            sheet = _chosen(book, reading.sheet, name)
            _check_formulas(archive, book.sheet_names.index(sheet.name), name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, calamine.CalamineError) as e:
        raise InputError(f"{name} cannot be read as a workbook: {e}") from None
    check_size(sheet.height, sheet.width, name)
    for number, row in enumerate(sheet.iter_rows(preserve_errors=True), 1):
        if number > max(reading.skip or 0, sheet.start[0]):
            # A stray cell far below the table leaves a million empty rows above it.
            cells = row[:2] if row.count("") == len(row) else row
            yield number, [as_text(getattr(cell, "value", cell), reading.decimal) for cell in cells]


def _chosen(book: Any, asked: str | None, name: str) -> Any:
    names = [s.name for s in book.sheets_metadata if s.visible == type(s.visible).Visible]
    if asked is not None and not (names := meant([asked], book.sheet_names)):
        raise InputError(f"{name} has no sheet {asked!r}. It has {book.sheet_names}.")
    sheets = [book.get_sheet_by_name(own, load_merged_cells=False) for own in names]
    if not (sheets := [sheet for sheet in sheets if sheet.height]):
        raise InputError(f"{name} has no cells in {names}. Its sheets are {book.sheet_names}.")
    longest, *others = sorted(sheets, key=lambda sheet: -sheet.height)
    if others and longest.height < LONGER * others[0].height:
        raise InputError(f"{name} has the sheets {[s.name for s in sheets]}. Use --sheet NAME.")
    if others:
        note(f"{name}: read the longest sheet, {longest.name!r}. Use --sheet to say otherwise.")
    return longest


def _check_formulas(archive: zipfile.ZipFile, sheet: int, name: str) -> None:
    part = f"xl/worksheets/sheet{sheet + 1}.xml"
    if part in archive.namelist() and (found := NO_RESULT.search(archive.read(part))):
        raise InputError(
            f"{name}, cell {found[1].decode()}: its formula has no saved result. Open the workbook "
            "in a spreadsheet program, and save it."
        )
