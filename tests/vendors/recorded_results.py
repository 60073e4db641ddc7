"""Run a folder's record.py as a user would, and change the file that it wrote."""

import importlib.util
import json
import zipfile

import numpy as np
import onnx
from oracle import onnxruntime

import qopt


def record(folder, *arguments, status=0):
    """Returns the results file. The script may import nothing of qopt's."""
    source = (folder / "record.py").read_text()
    assert "import qopt" not in source
    assert "from qopt" not in source
    spec = importlib.util.spec_from_file_location("record", folder / "record.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    results = folder.parent / f"results{len(list(folder.parent.glob('*.zip')))}.zip"
    modes = [word for word in arguments[:1] if not word.startswith("-")]
    try:
        script.main([*modes, str(results), *map(str, arguments[len(modes) :])])
        found = 0
    except SystemExit as stop:
        found = stop.code
    assert found == status
    return results


def confirmed(folder, *arguments, status=0):
    return qopt.confirm(folder, record(folder, *arguments, status=status))


def kinds(report):
    return {found.kind: found.severity for found in report.disagreements}


def found_as(report, kind):
    (found,) = (found for found in report.disagreements if found.kind == kind)
    return found


def edited(results, members=None, **about):
    """A copy in which these members and entries of results.json are others."""
    copy = results.with_name(f"edited_{results.name}")
    with zipfile.ZipFile(results) as old, zipfile.ZipFile(copy, "w") as new:
        content = {name: old.read(name) for name in old.namelist()}
        content["results.json"] = json.dumps(json.loads(content["results.json"]) | about)
        for name, data in (content | (members or {})).items():
            if data is not None:
                new.writestr(name, data)
    return copy


def with_fault(proto, node_name):
    """A chip that gives this Conv's channels in the reverse order."""
    faulty = onnx.ModelProto.FromString(proto.SerializeToString())
    nodes = list(faulty.graph.node)
    at = next(index for index, node in enumerate(nodes) if node.name == node_name)
    result, nodes[at].output[0] = nodes[at].output[0], "right"
    for name, number in {"first": -1, "last": -1000, "channels": 1, "back": -1}.items():
        faulty.graph.initializer.append(onnx.numpy_helper.from_array(np.array([number]), name))
    reverse = onnx.helper.make_node(
        "Slice", ["right", "first", "last", "channels", "back"], [result]
    )
    changed = [*map(copied, nodes[: at + 1]), reverse, *map(copied, nodes[at + 1 :])]
    del faulty.graph.node[:]
    faulty.graph.node.extend(changed)
    return faulty


def copied(node):
    return onnx.NodeProto.FromString(node.SerializeToString())


def tensors_of(proto, feed):
    """Every tensor, from onnxruntime."""
    opened = onnx.ModelProto.FromString(proto.SerializeToString())
    del opened.graph.output[:]
    names = [name for node in opened.graph.node for name in node.output]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(opened.SerializeToString(), options)
    return dict(zip(names, session.run(None, feed), strict=True))
