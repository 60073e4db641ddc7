"""Map the classes of a set of labels to the model's: by name where both have names."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from qopt.errors import QoptError, some_names
from qopt.tasks.head import Head
from qopt.tasks.labels.matching import out_of_numeric_order

# COCO's categories in the order of their ids, from 1. Ten ids were never used.
_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
    fire hydrant, , stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
    bear, zebra, giraffe, , backpack, umbrella, , , handbag, tie, suitcase, frisbee, skis,
    snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
    tennis racket, bottle, , wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
    orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, ,
    dining table, , , toilet, , tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
    toaster, sink, refrigerator, , book, clock, vase, scissors, teddy bear, hair drier,
    toothbrush"""
_COCO_BY_ID = ("", *(name.strip() for name in _COCO.split(",")))
_COCO_IDS = tuple(number for number, name in enumerate(_COCO_BY_ID) if name)
_VOC_SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_SYNSET = re.compile(r"n\d{8}")  # ImageNet's folders, which its models have in alphabetical order
_GIVE_NAMES = "give --class-names FILE, with the model's classes in its order, one on each line"


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _VOC_SPELLINGS.get(plain, plain)


def _real(names: Sequence[str]) -> bool:
    """Exporters fill in "0", "1" or "class0", "class1" where they know no names."""
    return any(_plain(name).removeprefix("class") != str(n) for n, name in enumerate(names))


def _object_classes(head: Head) -> list[int]:
    return [number for number in range(head.classes) if number != head.background]


def _uses_coco_ids(head: Head) -> bool:
    """Whether the model's classes are COCO's ids, gaps and all, as in SSD and DETR models."""
    count = head.classes - (head.background not in (None, 0))
    return head.family in ("ssd", "detr") and count == len(_COCO_BY_ID)


def by_names(head: Head, source: Path, names: Collection[str]) -> dict[str, int] | None:
    """None if nothing says what the model's classes are called."""
    known: Mapping[int, str] = dict(enumerate(head.class_names))
    if not _real(head.class_names):
        if not {_plain(name) for name in names} <= set(map(_plain, filter(None, _COCO_BY_ID))):
            return None
        if _uses_coco_ids(head):
            known = dict(enumerate(_COCO_BY_ID))
        elif len(slots := _object_classes(head)) == len(_COCO_IDS):
            known = {slot: _COCO_BY_ID[n] for slot, n in zip(slots, _COCO_IDS, strict=True)}
        else:
            return None
    numbers = {}
    for name in names:
        exact = [number for number, other in known.items() if other == name]
        close = exact or [n for n, other in known.items() if _plain(other) == _plain(name)]
        if len(close) > 1:
            raise QoptError(
                f"the model has {len(close)} classes called {name!r}", "label by class number"
            )
        numbers.update(dict.fromkeys([name], close[0]) if close else {})
    if strangers := sorted(set(names) - set(numbers)):
        raise QoptError(
            f"{source} has classes that the model lacks: {some_names(strangers)}",
            f"the model's are {some_names(list(known.values()))}; rename or remove the others",
        )
    return numbers


def from_numbers(head: Head, source: Path | str, used: Collection[int]) -> dict[int, int]:
    """For labels that count the classes from 0, without a background."""
    slots = _object_classes(head)
    if _uses_coco_ids(head) and max(used, default=0) < len(_COCO_IDS):
        slots = list(_COCO_IDS)
    if strangers := sorted(number for number in used if not 0 <= number < len(slots)):
        raise QoptError(
            f"{source} has the class {strangers[-1]}, "
            f"and the model's go from 0 to {len(slots) - 1}",
            "give labels for this model's classes, counted from 0",
        )
    return {number: slots[number] for number in used}


def from_categories(
    head: Head, source: Path, categories: Mapping[int, str], used: Collection[int]
) -> dict[int, int]:
    """For labels that list their classes, each with an id and a name."""
    if strangers := sorted(set(used) - set(categories)):
        raise QoptError(
            f"{source} uses the class {strangers[0]}, which its list of classes lacks",
            "add the class to that list",
        )
    ids, slots = sorted(categories), _object_classes(head)
    named = _real([categories[number] for number in ids]) and all(categories[n] for n in used)
    # Unused categories count too where the model has no names: a few may be COCO's by chance.
    names = {categories[number] for number in (used if _real(head.class_names) else ids)} - {""}
    if named and names and (numbers := by_names(head, source, names)) is not None:
        return {number: numbers[categories[number]] for number in used}
    if len(ids) == len(slots) + 1 and ids[0] not in used:
        ids = ids[1:]  # a background, or the parent category that some tools add
    if _uses_coco_ids(head) and len(ids) == len(_COCO_IDS):
        slots = list(_COCO_IDS)
    if len(ids) != len(slots):
        raise QoptError(f"{source} has {len(ids)} classes, and the model {len(slots)}", _GIVE_NAMES)
    in_order = dict(zip(ids, slots, strict=True))
    if _real(head.class_names) and (nameless := sorted(n for n in used if not categories[n])):
        own = {_plain(name): slot for slot, name in enumerate(head.class_names) if name}
        if any(own.get(_plain(categories[n]), slot) != slot for n, slot in in_order.items()):
            raise QoptError(
                f"{source} has no name for the class {nameless[0]}, "
                "and lists the others in another order than the model",
                "give that class its name",
            )
    return in_order


def _is_whole_number(word: str) -> bool:
    """Also as numpy.savetxt and spreadsheets write one."""
    is_number = re.fullmatch(r"-?\d{1,9}(\.\d+)?([eE]\+0\d)?", word)
    return bool(is_number) and float(word).is_integer()


def from_words(
    head: Head, source: Path, words: set[str], others: Collection[str] = ()
) -> dict[str, int]:
    """For labels that give each class as a name or a number. `others` are not used but exist."""
    odd = sorted(word for word in words if not _is_whole_number(word))
    numeric, counted = not odd, words - set(odd)
    if odd and counted and _real(head.class_names) and counted.isdisjoint(head.class_names):
        raise QoptError(
            f"{source} has {some_names(odd, 3)} among its class numbers",
            "give every class by its number, or every class by its name",
        )
    if numeric and not words <= set(head.class_names):
        slots = from_numbers(head, source, {int(float(word)) for word in words})
        return {word: slots[int(float(word))] for word in words}
    if numeric:
        return {word: head.class_names.index(word) for word in words}
    everything, classes = sorted({*words, *others}), _object_classes(head)
    is_imagenet = len(everything) == len(classes) and all(map(_SYNSET.fullmatch, everything))
    has_other_names = is_imagenet and words.isdisjoint(head.class_names)
    if not has_other_names and (numbers := by_names(head, source, words)) is not None:
        return numbers
    # Training tools number such classes in alphabetical order.
    if len(everything) != len(classes):
        raise QoptError(
            f"{source} names {len(everything):,} classes ({some_names(everything, 3)}), and the "
            f"model has {len(classes):,} without names",
            _GIVE_NAMES,
        )
    if pair := out_of_numeric_order(everything):
        raise QoptError(
            f"the model's classes have no names, and nothing says whether {pair[0]!r} or "
            f"{pair[1]!r} of {source} comes first",
            _GIVE_NAMES,
        )
    return dict(zip(everything, classes, strict=True))
