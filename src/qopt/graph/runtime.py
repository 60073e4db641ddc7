"""Run nodes and models in onnxruntime, by default with its optimizations off."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qopt.graph.core import Array, Node
from qopt.graph.protos import is_plain

_FATAL_ONLY = 4
IR_VERSION = 10
MOST_LOOP_SECONDS = 120
_LOOP_NODE = onnx.NodeProto(op_type="Loop").SerializeToString()
# In float32, with int64 indices, onnxruntime runs every operator that a rule would build.
_ALWAYS_RUNS = onnx.TensorProto.FLOAT


class RunError(Exception):
    """onnxruntime cannot load or run the model."""


class Endless(RunError):
    """The model was stopped. Another try would cost as long again."""


def _run_error(error: Exception) -> RunError:
    # Its messages carry C++ paths and signatures that say nothing to a user.
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S+\.(?:cc|h):\d+ (?:[^()]*::[^()]*\(.*?\)(?: const)? ?)?", "", text)
    return RunError(text[:400])


@contextmanager
def memory_pool() -> Iterator[None]:
    """The `pooled` sessions made inside share their tensors' memory, and keep it while they live.

    Asking the system anew for each large tensor can take a third of the time.
    """
    _replace_pool()
    try:
        yield
    finally:
        _replace_pool()  # onnxruntime would hold on to the full one, and cannot unregister it


def _replace_pool() -> None:
    arena, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", arena, 0, memory), onnxruntime.OrtArenaCfg({})
    )


class Session:
    def __init__(
        self,
        model: bytes,
        folder: Path | None = None,
        threads: int = 0,
        fast: bool = False,
        pooled: bool = False,
    ) -> None:
        """A `fast` session optimizes float layers, and still runs Q/DQ nodes as they stand."""
        options = onnxruntime.SessionOptions()
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if fast else levels.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", "0" if fast else "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if pooled:
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise _run_error(error) from None
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]
        self._options = onnxruntime.RunOptions()
        self._options.log_severity_level = _FATAL_ONLY
        self._loops = _LOOP_NODE in model

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._loops:
                results = self._run_stoppably(feeds)
            else:
                results = self._session.run(self.outputs, feeds, self._options)
        except TimeoutError:
            raise Endless(f"its Loop has not ended after {MOST_LOOP_SECONDS} s") from None
        except Exception as error:
            raise _run_error(error) from None
        return dict(zip(self.outputs, results, strict=True))

    def _run_stoppably(self, feeds: dict[str, Any]) -> Any:
        """In another thread, since onnxruntime does not return for Ctrl-C."""
        options = onnxruntime.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(self._session.run, self.outputs, feeds, options)
                return running.result(MOST_LOOP_SECONDS)
            finally:
                options.terminate = True


class TransientSession:
    """Is open only while it runs, so that two large models are never in memory together.

    Opening costs little where the weights are external data, which onnxruntime maps.
    """

    def __init__(self, model: bytes, folder: Path | None) -> None:
        self._model, self._folder = model, folder
        Session(model, folder)  # a model that cannot load says so now, as for any session

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return Session(self._model, self._folder).run(feeds)


@lru_cache(maxsize=512)
def _node_session(
    op: str, attributes: tuple[bytes, ...], dtypes: tuple[int, ...], results: int, opset: int
) -> Session | None:
    """One session serves every node of this form, whatever its shapes."""
    model = onnx.ModelProto(ir_version=IR_VERSION)
    model.opset_import.add(version=opset)
    node = model.graph.node.add(op_type=op)
    for data in attributes:
        node.attribute.add().MergeFromString(data)
    for index, dtype in enumerate(dtypes):
        node.input.append(f"in{index}" if dtype else "")
        if dtype:
            model.graph.input.add(name=f"in{index}").type.tensor_type.elem_type = dtype
    for index in range(results):
        node.output.append(model.graph.output.add(name=f"out{index}").name)
    try:
        return Session(model.SerializeToString(), threads=1)
    except RunError:
        return None


def _session_for(node: Node, opset: int) -> Session | None:
    dtypes = tuple(value.dtype if value else 0 for value in node.inputs)
    return _node_session(node.op, node.attributes, dtypes, len(node.outputs), opset)


def has_kernel(node: Node, opset: int) -> bool:
    """Whether onnxruntime runs the node's types: the checker takes an integer Gemm, it does not."""
    data = [value for value in node.inputs[:1] if value] + node.results[:1]
    if all(value.dtype in (_ALWAYS_RUNS, 0) for value in data):
        return True
    return _session_for(node, opset) is not None


def evaluate(node: Node, arrays: Sequence[Array | None], opset: int) -> list[Array] | None:
    """The node's results on these inputs, or None where onnxruntime cannot give them."""
    if node.domain or not all(is_plain(value.dtype) for value in node.reads):
        return None
    session = _session_for(node, opset)
    if session is None:
        return None
    feeds = {
        f"in{i}": np.require(a, None, ("C", "A")) for i, a in enumerate(arrays) if a is not None
    }
    try:
        results = session.run(feeds).values()
    except RunError:
        return None
    wanted = [array for array, value in zip(results, node.outputs, strict=True) if value]
    return wanted if all(isinstance(array, np.ndarray) for array in wanted) else None
