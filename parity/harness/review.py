"""Account for every field of a config against one port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

from parity.configs import effects, rotary
from parity.configs.effects import UNKNOWN
from parity.configs.findings import Finding, TranslatedConfig, spell
from parity.configs.names import group, meaning
from parity.configs.reading import Fields, is_config, saved_fields
from parity.configs.schema import REQUIRED, parameters_of
from parity.configs.slips import misspelt
from parity.configs.translation import Target, Translation, levels_of, values_by_path
from parity.configs.watching import WHOLE, attributes_of
from parity.errors import ModelError, origin, summarise
from parity.harness.ownership import model_types_of
from parity.harness.port import Port
from parity.harness.probing import Probe
from parity.harness.references import (
    Reference,
    config_class_of,
    needs_translation,
    port_config_of,
    translation_of,
)
from parity.harness.routing import structure_of
from parity.harness.support import Judge

_VOUCHED = "you vouch for it"


def adopted(port: Port, reference: Reference) -> Port:
    """The declaration with another reference. The port still gets its own class of config."""
    kind = config_class_of(port)
    takes = port.port_config or (None if isinstance(reference.config, kind) else kind)
    return replace(
        port, reference=reference.build, config=reference.config, port_config=takes, model_types=()
    )


def port_values(port: Port) -> Fields:
    """The port's config as plain fields, with the checkpoint's dtype."""
    if not needs_translation(port, port.config):
        return saved_fields(port.config)
    translation: Translation = translation_of(port, port.config, None)
    built = translation.build()
    return saved_fields(built) if is_config(built) else translation.plain()


def review(declared: Port, reference: Reference, written: Fields | None = None) -> TranslatedConfig:
    """``written`` is the config's file, which tells the fields given from those left out."""
    return _Review(declared, reference, written).result()


class _Review:
    def __init__(self, declared: Port, reference: Reference, written: Fields | None) -> None:
        self.declared, self.reference, self.written = declared, reference, written
        self.port = port = adopted(declared, reference)
        self.levels = levels_of(port.config)
        self.values = values_by_path(self.levels)
        self.translation: Translation | None = None
        self.targets = [Target(path, v, v, (path,)) for path, v in self.values.items()]
        if needs_translation(port, port.config):
            self.translation = translation_of(port, port.config, None)
            self.targets = self.translation.targets
        self.feeds: dict[str, list[Target]] = defaultdict(list)
        for target in self.targets:
            for path in target.origins:
                self.feeds[path].append(target)
        part = reduce(lambda f, n: f.get(n) or {}, reference.part.split(".")[:-1], written or {})
        self.slips = misspelt(part, port.config)
        self.probe = Probe(port)
        self.reads = self.probe.port_reads

    def result(self) -> TranslatedConfig:
        if self.probe.failure:
            refused = self._unbuildable(self.probe.failure)
            return TranslatedConfig(self.port.name, (refused,), {}, (), self._stranger())
        self.built = port_config_of(self.port, self.port.config)
        read = [path for t in self.targets if t.path in self.reads for path in t.origins]
        self.opaque = WHOLE in self.reads and "hidden_size" not in map(meaning, read)
        seen = {path: self._readers(path) for path in self.values}
        judge = Judge(
            self.declared.config, self.reference, self.probe, {p for p in seen if seen[p]}
        )
        labels, dropped = self._labels()
        findings = []
        for prefix, level in self.levels.items():
            for name in level.fields:
                path = prefix + name
                finding = self._finding(prefix, name, labels.get(path), seen[path], judge)
                if path in labels or seen[path] or finding.error or finding.remark == _VOUCHED:
                    findings.append(finding)
        if not any(finding.error for finding in findings) and (why := self._other_code(seen)):
            findings = [finding for finding in findings if finding.name != "model_type"]
            findings += [
                Finding("model_type", self.port.config.model_type, "unsupported", (), why, True)
            ]
        findings += [*dropped, *self._port_only()]
        values, remarks = port_values(self.port), tuple(self._remarks())
        return TranslatedConfig(self.port.name, tuple(findings), values, remarks, self._stranger())

    def _stranger(self) -> str:
        """Kindred families, such as Llama and Mistral, have most of their fields in common."""
        declared, config = self.declared, self.port.config
        if not is_config(declared.config) or config.model_type in model_types_of(declared):
            return ""
        ours, theirs = structure_of(declared.config), structure_of(config)
        if 2 * len(ours & theirs) > min(len(ours), len(theirs)):
            return ""
        return (
            f"This config is of the family {config.model_type!r}, and the port is for "
            f"{declared.config.model_type!r}. Give a checkpoint of that family, or another port. "
            "If the port covers both, list them in model_types= in parity.Port."
        )

    def _other_code(self, seen: Mapping[str, list[Target]]) -> str | None:
        """Qwen2 has biases that Llama lacks, and no field says so."""
        declared, model_type = self.declared, self.port.config.model_type
        if (
            self.reference.build is declared.reference
            or model_type in (declared.model_types or ())
            or self._is_vouched(model_type, "model_type")
            or seen["model_type"]
        ):
            return None
        known = {meaning(name) for name in self._declared_values()}
        if any(
            readers and self.values[p] and meaning(p) not in known for p, readers in seen.items()
        ):
            return None  # the port does more than its reference, so that is no yardstick
        how = self.probe.differs_from(declared.reference, config_class_of(declared))
        return how and (
            f"{self.reference.build.__name__} {how}, unlike {declared.reference.__name__}, for "
            "which the port was written; if it covers both, list them in model_types="
        )

    def _declared_values(self) -> Fields:
        config = self.declared.config
        return values_by_path(levels_of(config)) if is_config(config) else {}

    def _finding(
        self, prefix: str, name: str, label: str | None, readers: list[Target], judge: Judge
    ) -> Finding:
        path, value = prefix + name, self.values[prefix + name]
        shown = label or self.reference.part + path
        if name == "model_type" and not readers:
            return Finding(shown, self._model_type(prefix, value), "kept", (), "it picks the port")
        lost = self._lost_keys(path, readers)
        if readers and not lost:
            return self._supported(shown, value, label is not None, readers)
        fixed = next((t.value for t in self.targets if t.overrides == path), UNKNOWN)
        if self._is_vouched(value, path, shown):
            error, why = False, _VOUCHED
        elif path in self.slips:
            error, why = True, self.slips[path]
        elif lost:
            error, why = True, f"the port never reads its {', '.join(lost)}"
        else:
            error, why = judge.judge(prefix, name, fixed)
            if error and fixed is UNKNOWN and (counted := self._counted(prefix, name)):
                error, why = False, f"it is the length of {counted}, which the port reads"
        if error and name == "rope_scaling" and name not in shown:
            why = f"this is rope_scaling; {why}"
        if error and self.translation and not is_config(self.built) and not lost:
            kind = self.translation.kind.__name__
            takers = ", ".join(target.path for target in self.feeds[path])
            why += f" ({kind} holds it as {takers})" if takers else ""
            why += f" ({kind} has no field for it)" * (not takers and fixed is UNKNOWN)
        return Finding(shown, value, "unsupported", (), why, error)

    def _counted(self, prefix: str, name: str) -> str | None:
        """The list whose length the config's class keeps in this field, if the port reads it."""
        level = self.levels[prefix]
        if self.reference.stands_in or name in parameters_of(type(level.config)):
            return None
        lists = (n for n, v in level.fields.items() if isinstance(v, list | tuple))
        alike = (n for n in lists if len(level.fields[n]) == level.fields[name])
        is_count = name.startswith(("num_", "n_"))
        return next((n for n in alike if is_count and self._readers(prefix + n)), None)

    def _supported(self, shown: str, value: Any, given: bool, readers: list[Target]) -> Finding:
        names = tuple(target.path for target in readers)
        first = readers[0]
        differing = [t for t in readers if t.default is not REQUIRED and t.default != t.value]
        if not given and differing:
            remark = f"the port's default is {spell(differing[0].default)}"
            return Finding(shown, first.value, "defaulted differently", names, remark)
        remarks = [] if given else ["the reference's default"]
        if spell(first.value) != spell(value) and not isinstance(value, dict):
            remarks.append(f"written as {spell(first.value)}")
        plain = shown.removeprefix(self.reference.part)
        if plain in names or (is_config(self.built) and "rope_" in plain):
            others = names if len(names) > 1 else ()
            return Finding(shown, value, "kept", others, "; ".join(remarks))
        return Finding(shown, value, "renamed", names, "; ".join(remarks))

    def _readers(self, path: str) -> list[Target]:
        """The port's fields that hold this one, if the port makes use of any."""
        targets = self.feeds[path]
        if self.opaque:  # it copies the config whole, so only a comparison can tell
            return [] if meaning(path) in effects.FEATURES else targets
        used = any(t.path in self.reads or self._acts_through_others(t) for t in targets)
        return targets if used else []

    def _acts_through_others(self, target: Target) -> bool:
        """Whether the port's config class works it into a field that the port does read."""
        if not self.translation or is_config(self.built):
            return False
        *outer, name = target.path.split(".")
        translation = self.translation
        for step in outer:
            translation = translation.values[step]
        built = translation.build()
        if not hasattr(built, name):
            return True
        prefix = target.path.removesuffix(name)
        read = {n: v for n, v in attributes_of(built).items() if prefix + n in self.reads}
        for other in (*effects.nudges(target.value), target.default, None):
            with suppress(Exception):
                trial = replace(translation, values={**translation.values, name: other}).build()
                if any(spell(getattr(trial, key)) != spell(held) for key, held in read.items()):
                    return True
        return False

    def _lost_keys(self, path: str, readers: list[Target]) -> list[str]:
        """The settings of rotary scaling that the reference reads and the port does not."""
        value = self.values[path]
        if meaning(path) not in ("rope_scaling", "rope_parameters") or not value or not readers:
            return []
        if any(target.how == "fixed" or target.path not in self.reads for target in readers):
            return []  # the user's own code took it apart
        held = self.built
        for step in readers[0].path.split("."):
            held = getattr(held, step, {})
        if not isinstance(held, dict):
            return []
        by_layer = {f"{key}.": table for key, table in value.items() if isinstance(table, dict)}
        return [
            inner + key
            for inner, table in (by_layer or {"": value}).items()
            if rotary.type_of(table) != "default" or not by_layer
            for key in self._unread_keys(path, inner, table, readers)
        ]

    def _unread_keys(
        self, path: str, inner: str, table: Fields, readers: list[Target]
    ) -> Iterator[str]:
        def is_read(key: str) -> bool:
            return any(f"{target.path}.{inner}{key}" in self.reads for target in readers)

        own = self._declared_values().get(path) or {}
        own = own.get(inner.removesuffix("."), own) or {}
        is_the_declared_type = rotary.type_of(own) == rotary.type_of(table) and is_read("factor")
        typed = is_the_declared_type or rotary.type_of(table) == "default"
        if not typed and not any(map(is_read, rotary.TYPE_KEYS)):
            yield "rope_type"
        length = self.values.get(path[: path.rfind(".") + 1] + "max_position_embeddings")
        theirs = self.probe.reference_reads
        for key, value in table.items():
            if key in rotary.TYPE_KEYS or value is None or is_read(key):
                continue
            needed = not theirs or path not in theirs or f"{path}.{inner}{key}" in theirs
            if needed and (key, value) != ("original_max_position_embeddings", length):
                yield key

    def _is_vouched(self, value: Any, *names: str) -> bool:
        vouch = self.port.vouch
        given = [name for name in (*names, names[0].rpartition(".")[2]) if name in vouch]
        return any(not isinstance(vouch, Mapping) or vouch[name] == value for name in given)

    def _labels(self) -> tuple[dict[str, str], list[Finding]]:
        """Each path's name in the file, and the file's fields that transformers did not keep."""
        part = self.reference.part
        written = self.written or saved_fields(self.port.config)
        labels: dict[str, str] = {}
        dropped = []
        for label, value in self._flattened(written, "" if self.written else part):
            paths = (
                self._paths_of(label.removeprefix(part), value) if label.startswith(part) else []
            )
            labels |= {path: label + suffix for path, suffix in paths}
            if not label.startswith(part):
                why = f"the port covers only {part.removesuffix('.')}"
                dropped.append(Finding(label, value, "unsupported", (), why))
            elif not paths:
                why = effects.harmless(label) or "transformers takes it in as it reads"
                why = "it acts only in generation" if group(label) == "generation" else why
                dropped.append(Finding(label, value, "unsupported", (), why))
        return labels, dropped

    def _flattened(self, fields: Fields, prefix: str) -> Iterator[tuple[str, Any]]:
        nests = [self.reference.part + inner for inner in self.levels]
        for name, value in fields.items():
            if isinstance(value, dict) and any(n.startswith(f"{prefix}{name}.") for n in nests):
                yield from self._flattened(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    def _paths_of(self, label: str, value: Any) -> list[tuple[str, str]]:
        """Where a field of the file went, each with what its label adds."""
        prefix = max((p for p in self.levels if label.startswith(p)), key=len)
        name, level = label.removeprefix(prefix), self.levels[prefix]
        if name in ("rope_parameters", "rope_scaling") and "rope_scaling" in level.fields:
            inside = [key for key in rotary.APART if key in (value or {})]
            return [(f"{prefix}rope_scaling", ""), *((prefix + key, f".{key}") for key in inside)]
        alike = [field for field in level.fields if meaning(field) == meaning(name)]
        names = (level.config.attribute_map.get(name), name, *alike)
        return [(prefix + field, "") for field in names if field in level.fields][:1]

    def _port_only(self) -> Iterator[Finding]:
        for target in self.targets:
            if target.origins or target.how == "part":
                continue
            if is_config(self.built) and target.path not in self.reads:
                continue
            if target.how == "implied":
                default = "none" if target.default is REQUIRED else spell(target.default)
                remark = f"the reference implies this; the port's default is {default}"
                yield Finding(target.path, target.value, "defaulted differently", (), remark)
            else:
                remark = "fixed in the declaration" if target.how == "fixed" else "its default"
                yield Finding(target.path, target.value, "port only", (), remark)

    def _remarks(self) -> Iterator[str]:
        ours = getattr(self.declared.reference, "__name__", "its reference")
        if self.reference.stands_in:
            yield f"transformers has no code for this model_type, so {ours} stands in for it."
        elif self.reference.build is not self.declared.reference:
            yield (
                f"The port was written for {ours}. {self.reference.build.__name__} may differ in "
                "ways that no field shows: `parity check --smoke` compares the port with it."
            )
        if self.opaque:
            yield "The port copies the config whole, so only `parity check` can test what is kept."

    def _model_type(self, prefix: str, value: Any) -> Any:
        at_top = self.written and not prefix and not self.reference.part
        return self.written.get("model_type", value) if self.written and at_top else value

    def _unbuildable(self, error: Exception) -> Finding:
        """Name the field whose value the port refuses: the one that its declared value cures."""
        usual = self._declared_values()
        by_sense = {(path.rpartition(".")[0], meaning(path)): v for path, v in usual.items()}
        said = f"{summarise(error)} {origin(error)}".strip()
        quoted = [p for p, v in self.values.items() if v and type(v) is str and v in str(error)]
        for path in sorted(self.values, key=lambda path: path not in quoted):
            value, prefix = self.values[path], path.rpartition(".")[0]
            if not self.feeds[path] or effects.harmless(path) or meaning(path) == "model_type":
                continue
            fields = self.levels[prefix + "." * bool(prefix)].fields
            others = (by_sense.get((prefix, meaning(path)), UNKNOWN), effects.neutral(path, fields))
            for other in others:
                if other is not UNKNOWN and other != value and self.probe.builds_with(path, other):
                    why = f"the port cannot be built with it, and can with {spell(other)}. {said}"
                    return Finding(self.reference.part + path, value, "unsupported", (), why, True)
        raise ModelError(
            f"Port {self.port.name!r} cannot be built from this config: {said}\nCheck that code "
            "against the config's values.",
            "port",
        ) from error
