"""Find the head of a model whose end may have been cut off for the host."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qopt.errors import QoptError
from qopt.graph.core import Graph
from qopt.graph.join import joined
from qopt.graph.spelling import Unbuildable
from qopt.options import HeadOptions
from qopt.tasks.head import Head
from qopt.tasks.recognition.recognize import head_of


def find_head(
    parts: Sequence[Graph], options: HeadOptions, unrounded: Head | None = None
) -> tuple[Head, Graph]:
    """The head of the parts that run one after the other, and a copy of them as one graph.

    `unrounded` is the head before quantizing, which may have rounded a decoding's constants.
    """
    try:
        whole = joined(parts)
    except Unbuildable:  # no one opset holds them, and the first alone would mislead
        return head_of(parts[-1], HeadOptions(task="unknown")), parts[-1]
    return _head(whole, options, unrounded), whole


def _head(whole: Graph, options: HeadOptions, unrounded: Head | None) -> Head:
    try:
        head = head_of(whole, options)
    except QoptError:
        if unrounded is None:
            raise
        return unrounded
    if unrounded and (head.task, head.proved) != (unrounded.task, unrounded.proved):
        return unrounded
    return head


def renamed_head(head: Head, names: Mapping[str, str]) -> Head:
    def new(name: str) -> str:
        return names.get(name, name)

    levels = tuple(
        replace(level, tensors=tuple(replace(raw, name=new(raw.name)) for raw in level.tensors))
        for level in head.levels
    )
    layouts = tuple(
        {role: replace(columns, tensor=new(columns.tensor)) for role, columns in layout.items()}
        for layout in head.layouts
    )
    return replace(
        head,
        outputs=tuple(map(new, head.outputs)),
        prototypes=head.prototypes and new(head.prototypes),
        levels=levels,
        layouts=layouts,
    )


def options_for(head: Head, given: HeadOptions) -> HeadOptions:
    """What finds this head again, without the user's files."""
    anchors = [level.anchors for level in head.levels] if given.anchors else None
    names = head.class_names if given.class_names is not None else None
    return HeadOptions(task=given.task, class_names=names, anchors=anchors)
