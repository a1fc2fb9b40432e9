"""Pretrained models, loaded by their libraries without executing code from their files."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
lazy import transformers
lazy from huggingface_hub import snapshot_download, utils
lazy from sentence_transformers import SentenceTransformer
lazy from transformers.utils import logging

from al_experiments.data.pretrained import cache
from al_experiments.runtime import hardware

IMAGE_MODEL, TEXT_MODEL = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
MODEL_FILES = (".json", ".txt", ".model", ".safetensors")
"""Settings, vocabularies and weights. Pickles and Python files are never downloaded."""
DECODING_VERSION = 3
"""Increment it when the same file would give other pixels, so that cached features expire."""
NO_REMOTE_CODE = {"trust_remote_code": False, "local_files_only": True}


class ImageEncoder(NamedTuple):
    side: int | None
    """The side length to which the model resizes an image, if it declares one."""
    prepare: Callable[[Image.Image], Tensor]
    encode: Callable[[Tensor], Tensor]


def locate_model(model: str | Path) -> Path:
    """Return the model's directory, after downloading it once from the Hugging Face hub."""
    if not all(map(find_spec, ("transformers", "sentence_transformers"))):
        raise ValueError("pretrained features need the extra embed: pip install 'evibald[embed]'")
    if not (directory := Path(model).expanduser()).is_dir():
        directory = _download_model(os.fspath(model))
    if not any(directory.rglob("*.safetensors")):
        raise ValueError(f"{model} has no weights in safetensors; choose a model with that format")
    return directory


def compute_cache_key(directory: Path, device: str) -> str:
    """Hash all that determines the features: model files, dtype and decoding version."""
    paths = []
    for parent, subdirectories, names in directory.walk(follow_symlinks=True):
        # Hidden ones, such as .git, hold download metadata.
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths += [parent / name for name in names if not name.startswith(".")]
    paths = sorted(filter(Path.is_file, paths))
    digest = hashlib.sha256(f"{DECODING_VERSION} {_get_model_options(device)['dtype']}".encode())
    content_digests = cache.compute_file_digests(list(map(str, paths)))
    for path, content_digest in zip(paths, content_digests, strict=True):
        digest.update(os.fsencode(path.relative_to(directory)) + b"\0" + content_digest)
    return digest.hexdigest()[:32]


def load_image_encoder(directory: Path, device: str) -> ImageEncoder:
    """Load an encoder that gives the pooled output or, without a pooler, the class token."""
    with _wrap_model_loading(directory, "images"):
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **NO_REMOTE_CODE)
        model, loaded = transformers.AutoModel.from_pretrained(
            directory, output_loading_info=True, **_get_model_options(device), **NO_REMOTE_CODE
        )
        _require_weights(loaded)
    forward = getattr(model.to(device).eval(), "get_image_features", model)
    has_pooler = not loaded["missing_keys"]

    def prepare_image(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    def encode_pixels(pixels: Tensor) -> Tensor:
        output = forward(pixel_values=pixels.to(device, model.dtype))
        pooled = output.get("pooler_output") if has_pooler else None
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1)

    sides = [side for side in dict(getattr(processor, "size", None) or {}).values() if side]
    return ImageEncoder(max(sides, default=None), prepare_image, encode_pixels)


def load_text_encoder(directory: Path, device: str) -> Callable[[Sequence[str]], Tensor]:
    with _wrap_model_loading(directory, "text"):
        # This file names the classes to import.
        modules = directory / "modules.json"
        module_list = json.loads(modules.read_bytes()) if modules.exists() else []
        for module in module_list:
            if not module["type"].startswith("sentence_transformers."):
                raise ValueError(f"it needs code of its own ({module['type']}), which is not run")
        options = _get_model_options(device)
        model = SentenceTransformer(
            str(directory), device=device, model_kwargs=options, **NO_REMOTE_CODE
        )
        model = model.to(options["dtype"])
        # sentence-transformers does not report which weights it found.
        subdirectories = [module["path"] for module in module_list] or [""]
        for module, subdirectory in zip(model, subdirectories, strict=False):
            if (encoder := getattr(module, "auto_model", None)) is not None:
                _, loaded = type(encoder).from_pretrained(
                    directory / subdirectory, output_loading_info=True, **options, **NO_REMOTE_CODE
                )
                _require_weights(loaded)
        model.encode(["a trial"], show_progress_bar=False)
    return lambda texts: model.encode(
        list(texts), batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
    )


def _require_weights(loading_info: Mapping[str, Iterable[str]]) -> None:
    """Raise for missing weights, which transformers would randomise. A pooler may be absent."""
    if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        unexpected = sorted(loading_info["unexpected_keys"])
        detail = f"; its checkpoint has keys such as {unexpected[0]}" if unexpected else ""
        raise ValueError(f"it lacks the weights {missing[0]}{detail}")


def _get_model_options(device: str) -> dict[str, object]:
    is_fast = hardware.has_bfloat16() if device == "cpu" else torch.cuda.is_bf16_supported(False)
    return {
        "use_safetensors": True,
        "dtype": torch.bfloat16 if is_fast else torch.float32,
        # By default, a model's configuration could name a kernel to download. On the CPU in
        # bfloat16, eager attention is also twice as fast as torch's fused attention.
        "attn_implementation": "eager",
    }


def _download_model(name: str) -> Path:
    patterns = [f"*{suffix}" for suffix in MODEL_FILES]
    try:
        with utils.disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise ValueError(
            f"{name} is not a directory, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}); check the name and the network, or name a directory "
            "with a copy"
        ) from error


@contextmanager
def _wrap_model_loading(directory: Path, inputs: str) -> Iterator[None]:
    """Silence the library's logs and progress bars, and report any error in one line."""
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:
            # Its advice to trust the model's code names an option that we do not have.
            is_code = "trust_remote_code" in str(error)
            reason = "it needs code of its own, which is not run" if is_code else error
            raise ValueError(f"the model in {directory} cannot embed {inputs}: {reason}") from error
