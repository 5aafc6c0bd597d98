"""How large an input may be, as docs/formats.md states it. Each check is made before the memory is spent."""

from dataclasses import dataclass
from pathlib import Path

from rapf.errors import RapfError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str

    def check(self, found: int, what: object) -> None:
        if found > self.most:
            raise RapfError(f"{what} has {found:,} {self.unit}, and the limit is {self.most:,}. {self.remedy}.")

    def check_file(self, path: Path) -> None:
        if path.is_file():  # whoever reads it says if it is missing
            self.check(path.stat().st_size, path)


PIXELS = Limit(250_000_000, "pixels", "Scale it down")
ASPECT = Limit(1_000, "pixels of length to each one of breadth", "Crop it")  # scaling the short side up multiplies it
CLASSES = Limit(50_000, "classes", "Check that these are classes, and not a folder or a number for each image")
WIDTH = Limit(32_768, "numbers a row", "Check that these are pooled features, or project them to fewer")
VIEWS = Limit(256, "views of each image", "Ask for fewer")
PROMPTS_A_CLASS = Limit(10_000, "prompts", "Give fewer templates or descriptions")
PROMPTS = Limit(4_000_000, "prompts, counting for each class as many as the fullest has", "Give fewer")
IMAGE_FILE = Limit(1_000_000_000, "bytes", "Scale it down")
TEXT_FILE = Limit(200_000_000, "bytes", "Check that it is the file that you meant")
ORDER_FILE = Limit(1_000_000, "bytes", "Check that it is the file that you meant")
DATA_FILE = Limit(64_000_000_000, "bytes", "Keep fewer rows, or store them as float16")

_FREE_BYTES = 256_000_000
_MOST_INFLATION = 100


def check_declared(declared: int, path: Path | None) -> None:
    """Refuse a small file that would unpack to a great size. Real features hardly compress at all."""
    if path is None:  # the arrays are in memory already
        return
    DATA_FILE.check(declared, f"What {path} declares")
    size = path.stat().st_size
    if declared > max(_FREE_BYTES, _MOST_INFLATION * size):
        raise RapfError(
            f"{path} is {size:,} bytes long but declares {declared:,} bytes of arrays, and the limit is "
            f"{_MOST_INFLATION} times its length. If it is sound, save it again without compression."
        )
