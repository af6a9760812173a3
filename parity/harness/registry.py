"""Find declared ports: by entry point, ``file.py:name`` or ``module:name``."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from parity.errors import ParityError, UsageError, origin, suggest, summarise
from parity.harness.ownership import WAYS_OUT, check_claims
from parity.harness.port import Port
from parity.harness.project import configured_ports

GROUP = "parity.ports"


def installed() -> dict[str, str]:
    """The name of each port that a package registers, and where it is."""
    points = list(entry_points(group=GROUP))
    places = {point.name: point.value for point in points if not is_bundled(point.value)}
    for point in points:
        if point.value != places.setdefault(point.name, point.value) and not is_bundled(
            point.value
        ):
            raise UsageError(
                f"Two packages register a port named {point.name!r}: {point.value} and "
                f"{places[point.name]}. Rename one of the entry points."
            )
    return dict(sorted(places.items()))


def is_bundled(place: str) -> bool:
    """A bundled port gives way to another package's of the same name or ``model_type``."""
    return place.startswith("parity_models.")


def find_ports(selected: Iterable[str], configured: Iterable[str], folder: Path) -> list[Port]:
    """The selected ports; else the configured ones, relative to ``folder``; else all installed."""
    own = [port for spec in configured for port in _load(spec, folder, {})]
    ports = [port for spec in selected for port in load_ports(spec, Path.cwd(), own)] or own
    ports = ports or [port for name in installed() for port in _load(name, folder, {})]
    if not ports:
        raise UsageError(
            "No port is declared. Name one as file.py:name, or install a package that registers "
            f"one under the entry point {GROUP!r}."
        )
    unique: dict[str, Port] = {}
    for port in ports:
        if unique.setdefault(port.name, port) is not port:
            raise UsageError(f"Two ports are named {port.name!r}. Rename one of them.")
    check_claims(unique.values())
    return list(unique.values())


def require_known(selected: Iterable[str]) -> None:
    """Catch a wrong name or path at once, before the frameworks have been imported."""
    for spec in selected:
        if not _is_place(spec) and configured_ports()[0]:  # only importing them tells their names
            continue
        if (source := _split(_place_of(spec))[0]).endswith(".py"):
            _require_file(Path(source).resolve())


def project_ports() -> list[Port]:
    """Those in the ``parity_ports`` that pytest would find from the working directory."""
    specs, folder = configured_ports()
    return find_ports((), specs, folder) if specs else []


def load_ports(spec: str, folder: Path, own: Sequence[Port] = ()) -> list[Port]:
    """The ports of one name, ``file.py:name`` or ``module:name``. The project's go first."""
    known = () if _is_place(spec) else own or project_ports()
    return _load(spec, folder, {port.name: port for port in known})


def spec_of(port: Port, selected: Iterable[str], configured: Iterable[str], folder: Path) -> str:
    """What names the port on a command line in the working directory."""
    given = [*((spec, Path.cwd()) for spec in selected), *((spec, folder) for spec in configured)]
    for spec, start in given:
        if not _is_place(spec):
            continue
        source = _split(spec)[0]
        with suppress(UsageError):  # a checkpoint's folder may have a colon too
            declared = vars(import_source(source, start))
            for name in (name for name, held in declared.items() if held is port):
                is_moved = source.endswith(".py") and start != Path.cwd()
                return f"{start / source if is_moved else source}:{name}"
    return port.name


def _load(spec: str, folder: Path, named: dict[str, Port]) -> list[Port]:
    if spec in named:
        return [named[spec]]
    source, attribute = _split(_place_of(spec, named))
    module = import_source(source, folder)
    declared = {name: port for name, port in vars(module).items() if isinstance(port, Port)}
    ports = [p for name, p in declared.items() if attribute in ("", name, p.name)]
    if not ports:
        wanted = f" named {attribute!r}" if attribute else ""
        others = f" It has: {', '.join(declared)}." if declared else ""
        raise UsageError(f"{source} has no parity.Port{wanted}.{others}")
    return ports


def _place_of(spec: str, named: Iterable[str] = ()) -> str:
    if _is_place(spec):
        return spec
    places = installed()
    if spec not in places:
        known = [*named, *places]
        raise UsageError(
            f"No port is named {spec!r}.{suggest(spec.lower(), known)} Known ports: "
            f"{', '.join(known) or 'none'}. For your own, give file.py:name, or list it in "
            "parity_ports; for a checkpoint, its folder or its hub name with the owner."
        )
    return places[spec]


def _is_place(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py")


def _split(place: str) -> tuple[str, str]:
    """The file or module, and the name in it, if one is given."""
    source, colon, attribute = place.rpartition(":")
    return (source, attribute) if colon and not place.endswith(".py") else (place, "")


def import_source(source: str, folder: Path) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _import_file((folder / source).resolve())
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        return importlib.import_module(source)
    except ParityError:
        raise
    except Exception as error:
        advice = WAYS_OUT if "already used by a Transformers" in str(error) else ""
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            advice = (
                "To use recordings where torch is absent, import it only inside the function that "
                "builds the reference."
            )
        raise UsageError(
            f"Importing {source} failed: {summarise(error)}\n{origin(error)}{advice}".strip()
        ) from error


def _require_file(path: Path) -> None:
    if not path.is_file():
        near = suggest(path.name, (file.name for file in path.parent.glob("*.py")))
        raise UsageError(f"There is no file {path}.{near or ' Check the path.'}")


def _import_file(path: Path) -> ModuleType:
    """Import a file as its own project would: within its package, beside its neighbours."""
    _require_file(path)
    top, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (top / "__init__.py").is_file():
        top, parts = top.parent, [top.name, *parts]
    if str(top) not in sys.path:
        sys.path.insert(0, str(top))
    name = ".".join(parts)
    if len(parts) > 1 or path.stem == "__init__":
        return importlib.import_module(name)
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"{name}@{path.parent}".replace(".", "_")  # another module has this name
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
