"""cl.load_onnx. It needs onnxruntime alone, and neither torch nor Triton."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import Error
from ...library.format.engines import ONNXRUNTIME
from ...pickling import public

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

MODEL_FILE = "model.onnx"
_PROVIDER = "CUDAExecutionProvider"


@public
def load_onnx(
    directory: str | os.PathLike[str],
    options: "SessionOptions | None" = None,
    **provider_options: object,
) -> "InferenceSession":
    """Opens a folder that cl.export_onnx wrote, as a session of ONNX Runtime on the GPU.

    The keywords go to the CUDA provider, such as `device_id=1`.
    """
    import onnxruntime

    folder = Path(directory).expanduser().absolute()
    libraries = sorted(folder.glob(ONNXRUNTIME.file_name("*")))
    if not (libraries and (folder / MODEL_FILE).is_file()):
        raise ValueError(
            f"load_onnx(): 'directory' must hold {MODEL_FILE} and {ONNXRUNTIME.file_name('*')}, "
            f"got {folder}; name the folder that cl.export_onnx wrote"
        )
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise Error(f"load_onnx(): this onnxruntime has no {_PROVIDER}; install onnxruntime-gpu")
    onnxruntime.preload_dlls()  # Loads CUDA and cuDNN, if pip has installed them.
    options = options or onnxruntime.SessionOptions()
    for library in libraries:
        options.register_custom_ops_library(str(library))
    providers = [(_PROVIDER, provider_options)]
    return onnxruntime.InferenceSession(folder / MODEL_FILE, options, providers, enable_fallback=0)
