"""Which parameters were swept, and the slices of a sweep along one or two of them."""

from dataclasses import dataclass
from itertools import combinations

from rapf.experiment.selection import comparable_key, gather
from rapf.report.settings import SettingGroup, SettingRuns, value_order

_FEWEST_SEARCHED = 6  # fewer settings, no two of which differ in one parameter alone, are presets and not a search


@dataclass(frozen=True)
class SweptMethod:
    """The settings of one method that were run over the same orders."""

    settings: list[SettingRuns]
    names: list[str]  # the swept parameters
    anchor: SettingRuns  # slices pass through it: the best by validation or, with none, where the grid is fullest

    def lines(self, name: str) -> list[list[SettingRuns]]:
        """Return the sets of settings that are equal but for this parameter, each sorted by it."""
        having = [setting for setting in self.settings if name in setting.params]
        having.sort(key=lambda setting: value_order(setting.params[name]))
        return gather(having, lambda setting: setting.apart_from(name))

    def planes(self) -> list[tuple[str, str, list[SettingRuns]]]:
        """Return the slices through the anchor along two parameters that fill most of a grid, largest first."""
        planes = []
        for names in combinations([name for name in self.names if name in self.anchor.params], 2):
            key = self.anchor.apart_from(*names)
            cells = [s for s in self.settings if s.params.keys() >= set(names) and s.apart_from(*names) == key]
            across, down = (len({value_order(setting.params[name]) for setting in cells}) for name in names)
            if min(across, down) > 1 and len(cells) > 0.75 * across * down:
                planes.append((*names, cells))
        return sorted(planes, key=lambda plane: -len(plane[2]))


def find_sweeps(group: SettingGroup) -> list[SweptMethod]:
    sweeps = []
    for own in gather(group.rows, lambda setting: setting.method):
        settings = max(gather(own, comparable_key), key=len)
        varied = dict.fromkeys(name for setting in settings for name in setting.varied)
        company, names = dict.fromkeys(settings, 0), []
        for name in varied:
            having = [setting for setting in settings if name in setting.params]
            lines = SweptMethod(having, [], settings[0]).lines(name)
            values = {value_order(setting.params[name]) for setting in having}
            if len(lines) < len(having) or (len(having) >= _FEWEST_SEARCHED and len(values) > 1):
                names.append(name)
            for line in lines:
                company.update({setting: company[setting] + len(line) for setting in line})
        if names:
            anchor = settings[0] if group.validation else max(company, key=company.__getitem__)
            sweeps.append(SweptMethod(settings, names, anchor))
    return sweeps
