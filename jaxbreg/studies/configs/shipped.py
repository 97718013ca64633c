"""The study configs that come with jaxbreg."""

from pathlib import Path

from jaxbreg.config import InputError

_PACKAGE = Path(__file__).parents[2]


def find_config(given: Path) -> Path:
    """The file of that name if there is one, and else the shipped config, such as `table1`."""
    if given.exists() and not given.is_dir():
        return given
    # A wheel has them inside the package, and a source tree beside it.
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    shipped = {path.stem: path for path in sorted(folder.glob("*.toml")) if path.stem != "verify"}
    if str(given) not in shipped:
        raise InputError(f"There is no file {given}. The shipped configs are {', '.join(shipped)}.")
    return shipped[str(given)]
