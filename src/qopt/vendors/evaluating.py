"""Open an exported folder, to score it through the vendor's decoding."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from qopt.data.preprocessing import Preprocessing
from qopt.graph.core import Value
from qopt.options import HeadOptions
from qopt.tasks.detections import Thresholds
from qopt.tasks.head import DETECTION_TASKS, Head
from qopt.vendors.common.exported import ExportedFolder, Predictor
from qopt.vendors.vendor import vendor_of_folder


@dataclass(frozen=True)
class OpenFolder:
    """`Dataset(data, inputs, preprocessing, one_by_one=True)` gives the predictors' feeds."""

    head: Head
    inputs: list[Value]  # of the model that was exported; for `convert`, of quantized.onnx
    preprocessing: dict[str, Preprocessing]
    predictor: Predictor
    runs_in: str  # the simulator and its arithmetic, or onnxruntime for a float folder
    notes: list[str]
    folder: ExportedFolder

    @cached_property
    def own_predictor(self) -> Predictor:
        """The same arithmetic with the model's own decoding, to show what `rules` cost."""
        return self.folder.own_predictor()


def open_folder(path: Path, task: HeadOptions | None = None) -> OpenFolder:
    """What `task` holds replaces what the export was told."""
    folder, notes = ExportedFolder(Path(path), task), []
    steps = folder.preprocessing
    with vendor_of_folder(folder.path, folder.vendor) as vendor:
        predictor = vendor.predictor(folder)
    if not folder.records_preprocessing:
        for name in vendor.inputs_fed_bgr(folder):
            steps[name] = replace(steps.get(name, Preprocessing()), swap_rb=True)
        if any(step.folded_std for step in steps.values()):
            notes.append(
                f"{path} does not record how a photo is resized, so it is stretched; "
                "if its README says otherwise, add --resize"
            )
    own, usual = predictor.thresholds, Thresholds()
    if folder.head.task in DETECTION_TASKS and own.most < usual.most:
        notes.append(
            f"{path} was exported with --max-detections {own.most}, and mAP counts up to "
            f"{usual.most} boxes, so that may lower its score"
        )
    return OpenFolder(folder.head, folder.inputs, steps, predictor, folder.runs_in, notes, folder)
