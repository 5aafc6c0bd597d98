"""The command that shows what a run forgot."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rapf.api.errors import errors_of, saved_setting
from rapf.cli.common import CacheDir, Json, Root, RunsDir, show
from rapf.files import user_path


def errors(
    setting: Annotated[
        str | None,
        Argument(
            metavar="[SETTING]",
            help="As the report names it, such as 'rapf alpha=0.55'.  [default: the one saved last]",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A page with thumbnails (.html), or every image (.csv).  [default: print tables]"),
    ] = None,
    table: Annotated[
        str | None,
        Option(metavar="WORDS", help="Where several tables have it: words of one's title, such as 'dtd 5-shot'."),
    ] = None,
    root: Root = None,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Show the classes that lost most, and the images that were forgotten."""
    found = errors_of(*saved_setting(setting, table, runs_dir, may_fork=True), out, root, cache_dir)
    if as_json:
        show(found.to_dict())
    elif out:
        show(user_path(out))
    else:
        has_images = any(mistake.image for mistake in found.images)
        show(found.tables() + (["To see the images, add --out errors.html."] if has_images else []))
