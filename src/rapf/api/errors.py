"""Looking at a setting's errors."""

from dataclasses import replace

from rapf.cache.hdf5 import read_cache
from rapf.errors import RapfError
from rapf.experiment.result import Result, Summary
from rapf.experiment.store import runs_folder
from rapf.files import PathLike, user_path
from rapf.report.answers import cache_with_keys, image_keys
from rapf.report.errors import Errors
from rapf.report.groups import Group, Row
from rapf.report.picking import find_setting
from rapf.report.records import own_group
from rapf.report.results import check_destination, read_results
from rapf.terminal import log

_ENDINGS = ".html", ".csv"


def find_errors(
    setting: str | Summary | Result | None = None,
    *,
    table: str | None = None,
    out: PathLike | None = None,
    root: PathLike | None = None,
    cache_dir: PathLike | None = None,
    runs_dir: PathLike | None = None,
) -> Errors:
    """Find the classes that lost most and the images that were forgotten, as `rapf errors` does.

    The setting is a summary, a result, or the name of one in the runs folder. By default it is the one saved last.
    """
    if isinstance(setting, Summary | Result):
        group = own_group(setting if isinstance(setting, Summary) else Summary((setting,)))
        return errors_of(group, group.rows[0], out, root, cache_dir)
    if not isinstance(setting, str | None):
        raise RapfError(
            f"A {type(setting).__name__} is not one setting. Give a setting's name, what rapf.run returned, "
            "or a sweep's `best` or one of its `summaries`."
        )
    return errors_of(*saved_setting(setting, table, runs_dir), out, root, cache_dir)


def saved_setting(
    words: str | None, table: str | None, runs_dir: PathLike | None, may_fork: bool = False
) -> tuple[Group, Row]:
    """Return the setting that is named. Else it is the one saved last or, if a sweep saved that, the sweep's best."""
    if not any((folder := runs_folder(runs_dir)).glob("[!.]*.json")):
        raise RapfError(f"There is no result in {folder}. Make one with `rapf run`, or name a folder with --runs-dir.")
    groups = read_results([folder], may_fork=may_fork).groups
    if words or table:
        return find_setting(groups, words, table)
    settings = [(group, row) for group in groups for row in group.settings]
    settings.sort(key=lambda each: max(file.stat().st_mtime_ns for file in each[1].summary.files))
    group, row = settings[-1]
    newest = {(each.first.method, each.first.method_source): each.first.version for _, each in settings}
    ranking = next(rows for rows in group.rankings if row in rows)
    rivals = [each for each in ranking if each.first.version in newest.values()]  # older code was not in that sweep
    if group.validation and len(rivals) > 1:
        row = rivals[0]
        log.info("Showing '%s', the best on validation rows of the sweep saved last.", row.label)
    elif len(settings) > 1:
        log.info("Showing '%s', the setting saved last.", row.label)
    return group, row


def errors_of(
    group: Group, row: Row, out: PathLike | None, root: PathLike | None, cache_dir: PathLike | None
) -> Errors:
    """Find a setting's errors, and write them to `out`. Only a `root` that has none of the images is an error."""
    if path := user_path(out) if out else None:
        check_destination(path, "errors", _ENDINGS)
    keys, thumbnails, lacking = None, dict[int, bytes](), []
    try:
        keys = image_keys(cache := cache_with_keys(row.summary, cache_dir))
    except RapfError as error:
        if root:
            raise RapfError(f"--root cannot be used, since the runs' images are not known. {error}") from error
        lacking.append(f"Images are named by their test row, counting from 0. {error}")
    errors = Errors.of(group, row, keys)

    if keys and (root or (path and path.suffix.lower() == ".html")):
        from rapf.extract.thumbnails import make_thumbnails  # imports Pillow

        shown = [image[0].row for _, images, _ in errors.gallery for image in images]
        try:
            thumbnails, faults = make_thumbnails(read_cache(cache), shown or [0], root)  # so a wrong root is found out
        except RapfError as error:
            faults = [str(error)]
        if root and not thumbnails:
            raise RapfError(faults[0])
        if faults and shown:
            lacking.append(f"{'Some images' if thumbnails else 'Images'} are named, but not shown. {' '.join(faults)}")
    errors = replace(errors, thumbnails=thumbnails, lacking=[*errors.lacking, *lacking])
    if path:
        errors.write(path)
    return errors
