"""Load a target folder, for one SDK and SoC."""

import os
import re
import tomllib
from collections import ChainMap
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from qopt.errors import QoptError, unknown_name
from qopt.files import read_text
from qopt.graph.schemas import operator_names
from qopt.rulelang.library import common_names, shipped_folder
from qopt.rulelang.parser import check_unique, load_rules, rule_files_in
from qopt.rulelang.rule import REWRITE_KINDS, TARGET_KINDS, Rule
from qopt.rulelang.values import Version
from qopt.targets import scheme
from qopt.targets.speed import Speed, check_speed_table

FORMAT = 1
SETTINGS_FILE = "target.toml"
# What an [sdk.X] or [soc.X] table may override, with the value where nothing is said.
_LIMITS: dict[str, Any] = {
    "top_opset": 0,
    "safe_opset": 0,
    "least_opset": 0,
    "top_ir_version": 0,
    "most_subgraphs": 0,
    "most_nodes": 0,
    "most_quantized_nodes": 0,
    "never_alone": [],
    "keeps_scalars": False,
    "prefer": [],
    "cpu_fallback": True,
    "explicit_attributes": False,
    "unlisted": "",
    "vendor": "",
    "basis": "the target's own rules",
    "tools": "",
    "stock_firmware": "",
}
_QUANTIZATION, _SPEED = "quantization", "speed"
_GENERAL: dict[str, Any] = {
    "format": FORMAT,
    "description": "",
    "default_sdk": "",
    "default_soc": "",
    "sdk": {},
    "soc": {},
    "firmware": {},
}
_SOC_ONLY: dict[str, Any] = {"aliases": [], "sdks": [], "patched_sdks": []}
_CUSTOM_OPERATOR = re.compile(r"[a-z][\w.-]*\.\w+")  # as in com.microsoft.Gelu


@dataclass(frozen=True)
class Target:
    name: str
    folder: Path
    description: str
    sdk: str
    soc: str
    assumed: tuple[str, ...]  # which of "sdk" and "soc" the user left open
    sdks: tuple[str, ...]
    socs: tuple[str, ...]
    rules: tuple[Rule, ...]
    top_opset: int  # 0 stands for no limit, here and below
    safe_opset: int
    least_opset: int
    top_ir_version: int
    most_subgraphs: int
    most_nodes: int
    most_quantized_nodes: int
    never_alone: list[str]
    keeps_scalars: bool
    prefer: list[str]
    cpu_fallback: bool  # whether its runtime runs the nodes that the NPU does not take
    explicit_attributes: bool
    unlisted: str  # the evidence against an operator that no rule names
    vendor: str  # the package of qopt.vendors that reads its files or asks its compiler
    basis: str  # what its verdicts rest on
    tools: str  # the versions of the vendor's tools that serve this SoC
    stock_firmware: str
    scheme: scheme.Scheme
    speed: Speed = field(default_factory=Speed)
    patch: str = ""  # a later firmware than the stock one, if the user named it
    needs_patch: bool = False  # whether no stock board with this SoC has this SDK
    on_host: frozenset[str] = frozenset()  # tensors whose nodes the chip must not run

    @property
    def chip(self) -> dict[str, Any]:
        return {"sdk": Version(self.sdk), "soc": self.soc}


def no_target() -> Target:
    """Takes nothing and fuses nothing, for trying a rule by itself."""
    return Target("", Path(), "", "", "", (), (), (), (), **_LIMITS, scheme=scheme.Scheme())


def shipped_targets() -> list[str]:
    return sorted(path.parent.name for path in shipped_folder().glob(f"targets/*/{SETTINGS_FILE}"))


def load_target(
    given: str | os.PathLike[str], sdk: str | None = None, soc: str | None = None
) -> Target:
    folder, built_in = _folder(given)
    settings, rules = _shipped(folder) if built_in else _read(folder)
    chosen_soc = _choose_soc(settings, soc)
    chosen_sdk = _choose_sdk(settings, sdk, chosen_soc, newest=soc is not None)
    of_sdk, of_soc = settings["sdk"].get(chosen_sdk, {}), settings["soc"].get(chosen_soc, {})
    stock = ChainMap(of_soc, of_sdk, settings)["stock_firmware"]
    patch = _patch(sdk, stock)
    reached = [name for name in settings["firmware"] if Version(name) <= (patch or stock)]
    of_firmware = [settings["firmware"][name] for name in sorted(reached, key=Version.key)]
    tables = settings, of_sdk, *of_firmware, of_soc
    limits = dict(ChainMap(*reversed(tables)))
    quantization = ChainMap(*(table.get(_QUANTIZATION, {}) for table in reversed(tables)))
    speed = ChainMap(*(table.get(_SPEED, {}) for table in reversed(tables)))
    return Target(
        name=folder.name,
        folder=folder,
        description=settings["description"],
        sdk=chosen_sdk,
        soc=chosen_soc,
        assumed=tuple(k for k, v in (("sdk", sdk), ("soc", soc)) if v is None and settings[k]),
        sdks=tuple(settings["sdk"]),
        socs=tuple(settings["soc"]),
        rules=rules,
        **{key: limits[key] for key in _LIMITS},
        scheme=scheme.Scheme(**quantization),
        speed=Speed(**speed),
        patch=patch,
        needs_patch=chosen_sdk in of_soc.get("patched_sdks", ()),
    )


def _patch(sdk: str | None, stock: str) -> str:
    """The firmware that an SDK such as 11.0.8 spells out, if it is later than the stock one."""
    numbers = [*Version.key(str(sdk or "")), 0, 0, 0, 0][:4]
    later = bool(stock) and numbers[:3] > Version.key(stock)[:3]
    return "_".join(f"{number:02}" for number in numbers) if later else ""


def _folder(given: str | os.PathLike[str]) -> tuple[Path, bool]:
    if isinstance(given, str) and given.lower() in shipped_targets():
        return shipped_folder() / "targets" / given.lower(), True
    folder = Path(given)
    if not str(given) or not folder.is_dir():
        hint = f"(or give a folder that holds {SETTINGS_FILE})"
        raise unknown_name("target", str(given), shipped_targets(), hint)
    if not (folder / SETTINGS_FILE).is_file():
        raise QoptError(f"{folder} has no {SETTINGS_FILE}", "see docs/targets.md for its contents")
    return folder.resolve(), False


def _read(folder: Path, built_in: bool = False) -> tuple[dict[str, Any], tuple[Rule, ...]]:
    settings, kinds = _settings(folder / SETTINGS_FILE, built_in), (*TARGET_KINDS, *REWRITE_KINDS)
    rules = tuple(load_rules(rule_files_in([folder]), kinds, common_names(), built_in).rules)
    check_unique(rules)
    _check_names(folder / SETTINGS_FILE, settings, rules)
    return settings, rules


@cache
def _shipped(folder: Path) -> tuple[dict[str, Any], tuple[Rule, ...]]:
    return _read(folder, built_in=True)


def _settings(path: Path, built_in: bool) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text("utf-8") if built_in else read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise QoptError(f"{path}: {error}", "fix that line") from None
    if type(settings.get("format")) is int and settings["format"] != FORMAT:
        raise QoptError(f"{path}: this qopt reads format {FORMAT} only", "upgrade qopt")
    _check_table(path, "", settings, _GENERAL | _LIMITS)
    settings = _GENERAL | _LIMITS | settings
    for group, extra in (("sdk", {}), ("soc", _SOC_ONLY), ("firmware", {})):
        for name, table in settings[group].items():
            _check_table(path, f"{group}.{name}.", table, _LIMITS | extra)
        default = settings.get(f"default_{group}")
        if default and default not in settings[group]:
            raise QoptError(f"{path}: no table for default_{group}", f'add [{group}."{default}"]')
    return settings


def _check_table(path: Path, prefix: str, table: Any, expected: dict[str, Any]) -> None:
    if not isinstance(table, dict):
        raise QoptError(f"{path}: {prefix[:-1]} must be a table")
    for key, value in table.items():
        if key == _QUANTIZATION and expected is not scheme.SETTINGS:
            _check_table(path, f"{prefix}{key}.", value, scheme.SETTINGS)
            scheme.check_numbers(path, f"{prefix}{key}.", value)
            continue
        if key == _SPEED and expected is not scheme.SETTINGS:
            check_speed_table(path, prefix + key, value)
            continue
        if key not in expected:
            error = unknown_name("setting", prefix + key, [prefix + name for name in expected])
            quoting = 'a version is quoted, as in [sdk."11.0"]' if key.isdigit() else error.help
            raise QoptError(f"{path}: {error.message}", quoting)
        wanted = type(expected[key])
        if type(value) is not wanted or (wanted is list and any(type(v) is not str for v in value)):
            what = {int: "a whole number", str: "text in quotes", list: "a list of names in quotes"}
            what |= {bool: "true or false", dict: "a table"}
            raise QoptError(f"{path}: {prefix}{key} must be {what[wanted]}")


def _check_names(path: Path, settings: dict[str, Any], rules: tuple[Rule, ...]) -> None:
    """In every table, so that a slip shows before someone chooses that SDK or SoC."""
    operators = operator_names() | {"Constant", "Upsample"}
    patterns = {rule.name for rule in rules if rule.kind == "accept" and rule.spans_nodes}
    layers = {*operators, *patterns, *scheme.SPECIAL_LAYERS}
    tables = {"": settings}
    for group in ("sdk", "soc", "firmware"):
        tables |= {f"{group}.{name}.": table for name, table in settings[group].items()}
    for prefix, table in tables.items():
        key = "never_alone"
        try:
            for name in table.get(key, ()):
                if name not in operators and not _CUSTOM_OPERATOR.fullmatch(name):
                    raise unknown_name("operator", name, operators)
            for name, setting in table.get(_QUANTIZATION, {}).items():
                key = f"{_QUANTIZATION}.{name}"
                scheme.check_names(name, setting, layers)
        except QoptError as error:
            raise QoptError(f"{path}: {prefix}{key}: {error.message}", error.help) from None


def _choose_soc(settings: dict[str, Any], given: str | None) -> str:
    socs = settings["soc"]
    if given is None:
        return str(settings["default_soc"] or next(iter(socs), ""))
    names = {alias: name for name in socs for alias in (name, *socs[name].get("aliases", ()))}
    for alias, name in names.items():
        if alias.lower() == given.strip().lower():
            return str(name)
    raise unknown_name(
        "SoC", given, names, "" if names else "this target has no SoCs to choose from"
    )


def _choose_sdk(settings: dict[str, Any], given: str | None, soc: str, newest: bool) -> str:
    known = sorted(settings["sdk"], key=Version.key)
    released = [sdk for sdk in known if sdk in settings["soc"].get(soc, {}).get("sdks", known)]
    if given is None:
        usual = settings["default_sdk"]
        return str(usual if usual in released and not newest else next(reversed(released), ""))
    text = str(given).strip().lower()
    # 10.1, 10_01 and 10.01.00.04 are one release.
    numbers = (Version.key(text) + [0])[:2] if re.fullmatch(r"v?\d[\d._]*", text) else None  # noqa: RUF005
    sdk = next((s for s in known if s.lower() == text or Version.key(s) == numbers), None)
    if sdk is None:
        choices = "choose from " + ", ".join(known) if known else "this target has no SDK versions"
        raise QoptError(f"unknown SDK {given!r}", choices)
    if sdk not in (*released, *settings["soc"].get(soc, {}).get("patched_sdks", ())):
        raise QoptError(
            f"SDK {sdk} was not released for {soc}", "choose from " + ", ".join(released)
        )
    return str(sdk)
